// The pieces of memory that an access must stay inside: tensors' storages, and arrays.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "marks.h"
#include "races.h"

namespace ptx {

enum class Space { kGlobal, kShared, kLocal };

struct Area : StorageLayout {
  Space space = Space::kGlobal;
  u32 index = 0;          // Among the launch's storages, or the block's arrays.
  u32 first_region = 0;   // This names a storage, for a pointer of unknown origin.
  u64 thread_stride = 0;  // Each thread has its own copy of a local array.
  Mark* marks = nullptr;  // An array has one for each 4 bytes.
  AreaHistory history;

  bool allows(u64 offset, u32 bytes) const;
};

// An array of shared or local memory, for one resident block.
struct Array : Area {
  std::vector<u8> own_data;
  std::vector<Mark> own_marks;
  std::vector<double> own_shadows;
};

// A pointer's origin is a number that stands for the address that it was first loaded as, its root.
// Origins are added and subtracted with their pointers, so `a + (b - a)` has the origin of `b`.
// Any other sum of origins fails a checksum, and the access is then checked by its address alone.
using Origin = u32;

class GlobalMemory {
 public:
  explicit GlobalMemory(Resolve resolve) : resolve_(resolve) {}

  // A region is one view of a storage. Python numbers both, and may describe a storage again.
  void add_region(u32 region, u32 storage, const StorageLayout& layout, u64 low, u64 high);

  Origin origin_of_region(u32 region);
  Origin origin_of_root(u64 address);

  // These return 0 if they find no region.
  u32 region_of(Origin origin);
  u32 region_at(u64 address, u32 bytes);

  Area& area_of(u32 region) {
    return *storages[regions_[region].storage];
  }

  std::vector<std::unique_ptr<Area>> storages;

 private:
  struct Region {
    u32 storage = 0;
    u64 end = 0;
  };
  struct Root {
    u64 address = 0;
    u32 region = 0;
    bool is_resolved = false;
  };

  Origin add_root(const Root& root);
  u32 known_region_at(u64 address, u32 bytes) const;
  u32 ask_python(u64 address, bool is_accessed);

  Resolve resolve_;
  std::vector<Region> regions_;
  std::multimap<u64, u32> regions_by_start_;
  std::vector<Root> roots_ = {Root{0, 0, true}};
  std::unordered_map<u64, Origin> origins_by_root_;
  std::unordered_map<u32, Origin> origins_by_region_;
};

}  // namespace ptx
