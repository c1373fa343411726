#include "areas.h"

#include "machine.h"

namespace ptx {
namespace {

constexpr int kRootBits = 18;
constexpr u32 kMostRoots = 1 << kRootBits;
// A loaded value outside these limits is an integer, unless it points into a known tensor.
constexpr u64 kLeastAddress = u64{1} << 32;
constexpr u64 kAddressLimit = u64{1} << 56;

Origin origin_of_number(u32 number) {
  return static_cast<u32>(scramble(number)) << kRootBits | number;
}

}  // namespace

bool Area::allows(u64 offset, u32 bytes) const {
  if (offset < low || offset > high || high - offset < bytes) {
    return false;
  }
  return allowed == nullptr || std::memchr(allowed + offset, 0, bytes) == nullptr;
}

void GlobalMemory::add_region(u32 region, u32 storage, const StorageLayout& layout, u64 low,
                              u64 high) {
  if (storage >= storages.size()) {
    storages.resize(storage + 1);
  }
  if (storages[storage] == nullptr) {
    storages[storage] = std::make_unique<Area>();
    storages[storage]->index = storage;
    storages[storage]->first_region = region;
  }
  static_cast<StorageLayout&>(*storages[storage]) = layout;
  if (region >= regions_.size()) {
    regions_.resize(region + 1);
  }
  regions_[region] = {storage, layout.address + high};
  if (low < high) {
    regions_by_start_.emplace(layout.address + low, region);
  }
}

Origin GlobalMemory::add_root(const Root& root) {
  if (roots_.size() == kMostRoots) {
    return 0;
  }
  roots_.push_back(root);
  return origin_of_number(static_cast<u32>(roots_.size() - 1));
}

Origin GlobalMemory::origin_of_region(u32 region) {
  const auto [entry, is_new] = origins_by_region_.try_emplace(region, 0);
  if (is_new) {
    entry->second = add_root({0, region, true});
  }
  return entry->second;
}

Origin GlobalMemory::origin_of_root(u64 address) {
  if (const u32 region = known_region_at(address, 1); region != 0) {
    return origin_of_region(region);
  }
  if (address < kLeastAddress || address >= kAddressLimit || roots_.size() >= kMostRoots / 2) {
    return 0;
  }
  const auto [entry, is_new] = origins_by_root_.try_emplace(address, 0);
  if (is_new) {
    entry->second = add_root({address, 0, false});
  }
  return entry->second;
}

u32 GlobalMemory::region_of(Origin origin) {
  const u32 number = origin % kMostRoots;
  if (number >= roots_.size() || origin != origin_of_number(number)) {
    return 0;
  }
  if (!roots_[number].is_resolved) {
    const u64 address = roots_[number].address;
    const u32 known = known_region_at(address, 1);
    roots_[number] = {address, known != 0 ? known : ask_python(address, false), true};
  }
  return roots_[number].region;
}

u32 GlobalMemory::region_at(u64 address, u32 bytes) {
  const u32 known = known_region_at(address, bytes);
  if (known != 0) {
    return known;
  }
  // An address in a storage that the launch knows belongs to it, and is then found out of bounds.
  for (const auto& area : storages) {
    if (address - area->address < area->size) {
      return area->first_region;
    }
  }
  return ask_python(address, true);
}

u32 GlobalMemory::known_region_at(u64 address, u32 bytes) const {
  auto after = regions_by_start_.upper_bound(address);
  while (after != regions_by_start_.begin()) {
    const u32 region = (--after)->second;
    const Area& area = *storages[regions_[region].storage];
    if (address - area.address >= area.size) {
      return 0;
    }
    if (address < regions_[region].end && area.allows(address - area.address, bytes)) {
      return region;
    }
  }
  return 0;
}

u32 GlobalMemory::ask_python(u64 address, bool is_accessed) {
  const u64 answer = resolve_(address, is_accessed);
  if (answer == 0 || answer > regions_.size()) {
    throw Fault{.problem = kPythonRaised};
  }
  return static_cast<u32>(answer - 1);
}

}  // namespace ptx
