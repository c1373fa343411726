// How the race check keeps the lists of accesses of each cell.
#pragma once

#include "machine.h"

namespace ptx {

// A list is a link if its top bit is set. If not, it is one access, which has from the top the
// number of its event, a bit that says that it stored the value that was there, and its lane.
constexpr AccessList kIsLink = 1u << 31;
constexpr int kEventShift = 6;
constexpr AccessList kUnchanging = 1 << 5;

inline int lane_of(AccessList access) {
  return static_cast<int>(access % kWarpSize);
}

inline Page& RaceCheck::page_at(u64 offset) {
  if (offset >> kPageShift != page_number_) {
    page_number_ = offset >> kPageShift;
    auto& pages = area_.history.pages;
    if (pages.empty()) {
      pages.resize(area_.size / kPageBytes + 1);
    }
    if (pages[page_number_] == nullptr) {
      pages[page_number_] = std::make_unique<Page>();
    }
    page_ = pages[page_number_].get();
    prepare(*page_, page_number_ << kPageShift);
  }
  return *page_;
}

inline AccessList* RaceCheck::cells(Page& page, ListKind kind, u64 offset) {
  std::vector<AccessList>& lists = page.cells[kind];
  if (lists.empty()) {
    lists.resize(kPageBytes >> page.cell_shift);
    if (area_.space == Space::kGlobal) {
      warp_.launch.pass.history_bytes += lists.size() * sizeof(AccessList);
    }
  }
  return &lists[offset % kPageBytes >> page.cell_shift];
}

inline AccessList RaceCheck::access_of(int lane) {
  if (event_number_ == 0) {
    event_number_ = static_cast<u32>(log_.events.size());
    log_.events.push_back(event_);
  }
  return event_number_ << kEventShift | lane;
}

inline void RaceCheck::push(AccessList& list, AccessList access) {
  if (list == 0) {
    list = access;
  } else if (const u32 link = log_.free_links; link != 0) {
    log_.free_links = log_.links[link].rest;
    log_.links[link] = {access, list};
    list = kIsLink | link;
  } else {
    log_.links.push_back({access, list});
    list = kIsLink | static_cast<u32>(log_.links.size() - 1);
  }
}

inline void RaceCheck::release_links(AccessList& list) {
  while ((list & kIsLink) != 0) {
    const u32 link = list & ~kIsLink;
    list = std::exchange(log_.links[link].rest, log_.free_links);
    log_.free_links = link;
  }
  list = 0;
}

// Visits the accesses from the newest on, until `visit` returns false.
template <class Visit>
inline void RaceCheck::walk(AccessList list, Visit visit) {
  while ((list & kIsLink) != 0) {
    const AccessLog::Link link = log_.links[list & ~kIsLink];
    ++warp_.launch.pass.list_steps;
    if (!visit(link.access)) {
      return;
    }
    list = link.rest;
  }
  if (list != 0) {
    visit(list);
  }
}

}  // namespace ptx
