"use strict";
const list = document.getElementById("ops");
const ops = [...(list?.children ?? [])];
const collator = new Intl.Collator(undefined, { numeric: true });

function filter() {
  const terms = document.getElementById("search").value.toLowerCase().split(/\s+/);
  const verdict = document.getElementById("verdict").value;
  for (const op of ops) {
    op.words ??= op.firstElementChild.textContent.toLowerCase();
    const isOther = verdict && op.dataset.verdict !== verdict;
    op.hidden = isOther || !terms.every((term) => op.words.includes(term));
  }
}

function keyOf(op, rank, by) {
  if (by === "name") return op.querySelector(".name").textContent;
  return by === "rank" ? rank : -parseFloat(op.dataset[by]);
}

function sort(head) {
  const sign = head.dataset.order === "first" ? -1 : 1;
  for (const other of head.parentElement.children) delete other.dataset.order;
  head.dataset.order = sign > 0 ? "first" : "reversed";
  const rows = ops.map((op, rank) => ({ op, key: keyOf(op, rank, head.dataset.by) }));
  rows.sort((a, b) =>
    typeof a.key === "string"
      ? sign * collator.compare(a.key, b.key)
      : isNaN(a.key) - isNaN(b.key) || sign * (a.key - b.key) || 0,
  );
  rows.forEach(({ op }) => list.append(op));
}

for (const head of document.querySelectorAll("[data-by]")) {
  const button = Object.assign(document.createElement("button"), { textContent: head.textContent });
  head.replaceChildren(button);
  head.addEventListener("click", () => sort(head));
}

for (const filters of document.querySelectorAll(".filters")) {
  filters.addEventListener("input", filter);
  filters.hidden = false;
}
