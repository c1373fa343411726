"use strict";
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const collator = new Intl.Collator(undefined, { numeric: true });
let limit = PAGE;

function closeDetails(table) {
  table.querySelectorAll(".detail").forEach((row) => row.remove());
  table.querySelectorAll("[aria-expanded]").forEach((row) => (row.ariaExpanded = "false"));
}

function filter() {
  const terms = byId("search").value.toLowerCase().split(/\s+/);
  const [verdict, kind] = [byId("verdict").value, byId("kind").value];
  let matches = 0;
  closeDetails(byId("table"));
  for (const row of [...byId("table").tBodies[0].rows]) {
    row.words ??= row.textContent.toLowerCase();
    const match =
      (!verdict || row.dataset.verdict === verdict) &&
      (!kind || row.dataset.kind === kind) &&
      terms.every((term) => row.words.includes(term));
    row.hidden = !match || ++matches > limit;
  }
  byId("shown").textContent = `${Math.min(matches, limit)} of ${matches} shown.`;
  byId("more").hidden = matches <= limit;
}

function sort(header) {
  const table = header.closest("table");
  const first = header.classList.contains("number") ? "descending" : "ascending";
  const other = first === "ascending" ? "descending" : "ascending";
  const order = header.ariaSort === first ? other : first;
  const sign = order === "ascending" ? 1 : -1;
  table.querySelectorAll("th").forEach((cell) => (cell.ariaSort = cell === header ? order : null));
  closeDetails(table);
  const rows = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    return { row, key: "sort" in cell.dataset ? parseFloat(cell.dataset.sort) : cell.textContent };
  });
  rows.sort((a, b) =>
    typeof a.key === "string"
      ? sign * collator.compare(a.key, b.key)
      : isNaN(a.key) - isNaN(b.key) || sign * (a.key - b.key) || 0,
  );
  rows.forEach(({ row }) => table.tBodies[0].append(row));
  if (table.id === "table") filter();
}

function toggle(row) {
  if (!row?.ariaExpanded) return;
  const open = row.ariaExpanded === "true";
  row.ariaExpanded = String(!open);
  if (open) return row.nextElementSibling.remove();
  const detail = Object.assign(document.createElement("tr"), { className: "detail" });
  const cell = Object.assign(detail.insertCell(), { colSpan: row.cells.length });
  cell.append(row.querySelector("template").content.cloneNode(true));
  row.after(detail);
}

for (const header of document.querySelectorAll(".sortable th:not([data-fixed])")) {
  const button = Object.assign(document.createElement("button"), { textContent: header.textContent });
  header.replaceChildren(button);
  header.addEventListener("click", () => sort(header));
}

if (byId("table")) {
  const body = byId("table").tBodies[0];
  for (const template of body.querySelectorAll("template")) {
    Object.assign(template.closest("tr"), { tabIndex: 0, ariaExpanded: "false" });
  }
  body.addEventListener("click", (event) => toggle(event.target.closest("tr")));
  body.addEventListener("keydown", (event) => event.key === "Enter" && toggle(event.target));
  document.querySelector(".filters").addEventListener("input", () => {
    limit = PAGE;
    filter();
  });
  byId("more").addEventListener("click", () => {
    limit *= 10;
    filter();
  });
  document.querySelectorAll("#series > [hidden]").forEach((part) => (part.hidden = false));
  filter();
}
