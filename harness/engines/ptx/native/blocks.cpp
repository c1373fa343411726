// Allocates blocks and their warps, and resets them for each place in the grid.
#include <algorithm>
#include <numeric>

#include "machine.h"

namespace ptx {
namespace {

// A handler may read a word past its register, and discard it.
constexpr u64 kSpareWords = 4;

void allocate(Array& array, const Launch& launch, u32 index) {
  const ArrayLayout& layout = launch.arrays[index];
  const u64 padded = (layout.size + u64{31}) / 32 * 32;
  array.space = layout.is_shared != 0 ? Space::kShared : Space::kLocal;
  array.index = index;
  array.address = u64{kWindow} << 32 | u64{index + 1} << kArrayShift;
  array.size = layout.size;
  array.high = layout.size;
  array.thread_stride = layout.is_shared != 0 ? 0 : padded;
  array.own_data.resize(layout.is_shared != 0 ? padded : padded * launch.threads);
  array.data = array.own_data.data();
  if (launch.exact != nullptr) {
    array.own_shadows.resize(array.own_data.size() / 2);
    array.shadows = array.own_shadows.data();
    array.shadow_step = 2;
  } else {
    array.own_marks.resize(array.own_data.size() / 4);
    array.marks = array.own_marks.data();
  }
}

}  // namespace

Warp::Warp(Block& owner, u32 number) : block(owner), launch(owner.launch), index(number) {
  const u64 count = launch.word_count + kSpareWords;
  const u32 threads = launch.threads - index * kWarpSize;
  present = threads < kWarpSize ? lane_bit(threads) - 1 : kAllLanes;
  own_words.resize(count);
  words = own_words.data();
  marked.resize(count);
  explained.resize(count);
  marks.reset(new Word[count]);
  exact = launch.exact;
  sums_as_the_card = launch.sums_as_the_card != 0;
  if (exact != nullptr) {
    WordShadows none;
    std::fill_n(none.halves[0], kWarpSize, kNoShadow);
    std::fill_n(none.halves[1], kWarpSize, kNoShadow);
    own_shadows.assign(count, none);
    shadows = own_shadows.data();
  }
  for (const Constant* constant = launch.constants;
       constant < launch.constants + launch.constant_count; ++constant) {
    std::fill_n(words[constant->word].lanes, kWarpSize, constant->bits);
    for (int half = 0; shadows != nullptr && half < 2; ++half) {
      std::fill_n(shadows[constant->word].halves[half], kWarpSize, constant->shadows[half]);
    }
  }
  for (u64 pc = launch.prologue_start; pc < launch.instruction_count; ++pc) {
    const Instruction& instruction = launch.instructions[pc];
    launch.operations[instruction.handler].effect(*this, instruction, kAllLanes);
  }
}

void Warp::start() {
  std::fill_n(pcs, kWarpSize, 0);
  live = present;
  trips = 0;
  polls_in_vain = false;
  std::fill(std::begin(last_polls), std::end(last_polls), 0);
  std::copy(launch.marked_at_start.begin(), launch.marked_at_start.end(), marked.begin());
  std::fill(explained.begin(), explained.end(), 0);
  order.synced.entries.clear();
  order.converged.entries.clear();
  order.just_fenced = 0;
  if (block.has_knowledge) {
    std::memset(order.knowledge, 0, sizeof order.knowledge);
  }
  copies.clear();
}

Block::Block(Launch& owner) : launch(owner), arrays(owner.array_count) {
  for (u32 index = 0; index < arrays.size(); ++index) {
    allocate(arrays[index], launch, index);
  }
  warp_order.resize((launch.threads + kWarpSize - 1) / kWarpSize);
  std::iota(warp_order.begin(), warp_order.end(), 0);
  warps.reserve(warp_order.size());
  for (u32 index : warp_order) {
    warps.emplace_back(*this, index);
  }
}

void Block::start(u32 new_place) {
  place = new_place;
  for (Warp& warp : warps) {
    warp.start();
  }
  for (size_t at = 1; launch.shuffle != 0 && at < warp_order.size(); ++at) {
    std::swap(warp_order[at],
              warp_order[scramble(launch.shuffle + place * kWarpSize + at) % (at + 1)]);
  }
  live_warps = static_cast<u32>(warps.size());
  for (Array& array : arrays) {
    std::fill(array.own_marks.begin(), array.own_marks.end(), make_mark(kNeverStored, 0));
    std::fill(array.own_shadows.begin(), array.own_shadows.end(), kNoShadow);
    array.history.records_reads = launch.hindsight.recorded_arrays[array.index];
  }
  std::fill(std::begin(barriers), std::end(barriers), Barrier{});
  barrier_time = launch.pass.now;
  mispairing = Fault{};
  has_knowledge = false;
  log.clear();
  launch.pass.cause_count -= causes.size();
  causes.clear();
  if (!released.empty() || !first_causes.empty()) {
    released.clear();
    first_causes.clear();
  }
}

}  // namespace ptx
