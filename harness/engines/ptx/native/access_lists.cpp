#include "access_lists.h"

#include <algorithm>

namespace ptx {

// Forgets what a barrier has ordered, keeps the bytes for an undo, and splits cells that are larger
// than this access.
void RaceCheck::prepare(Page& page, u64 offset) {
  if (page.used_at <= horizon_) {
    for (auto& lists : page.cells) {
      lists.clear();
    }
    page.cell_shift = std::countr_zero(bytes_);
  }
  page.used_at = event_.time;
  if (area_.space == Space::kGlobal && (event_.mode & kWrites) != 0 && page.original.empty()) {
    const u8* data = area_.data + offset;
    page.original.assign(data, data + std::min(kPageBytes, area_.size - offset));
    warp_.launch.pass.history_bytes += page.original.size();
  }
  const int finer = page.cell_shift - std::countr_zero(bytes_);
  if (finer <= 0) {
    return;
  }
  page.cell_shift -= finer;
  for (auto& lists : page.cells) {
    std::vector<AccessList> split(lists.size() << finer);
    std::vector<AccessList> accesses;
    for (size_t cell = 0; cell < split.size(); ++cell) {
      accesses.clear();
      walk(lists[cell >> finer], [&](AccessList access) {
        accesses.push_back(access);
        return true;
      });
      std::for_each(accesses.rbegin(), accesses.rend(),
                    [&](auto each) { push(split[cell], each); });
    }
    if (area_.space == Space::kGlobal) {
      warp_.launch.pass.history_bytes += split.size() * sizeof(AccessList);
    }
    lists = std::move(split);
  }
}

void undo_writes(Area& area) {
  AreaHistory& history = area.history;
  for (size_t number = 0; number < history.pages.size(); ++number) {
    if (const Page* page = history.pages[number].get()) {
      std::copy(page->original.begin(), page->original.end(), area.data + number * kPageBytes);
    }
  }
  history = {.pages = {}, .records_reads = history.records_reads};
}

}  // namespace ptx
