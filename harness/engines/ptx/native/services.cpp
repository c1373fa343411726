// assert, trap and printf, and the instruction that stands for one that the engine cannot run.
#include <algorithm>

#include "accesses.h"

namespace ptx {
namespace {

constexpr size_t kMostPrints = 1000;

// `mode` is the Problem.
void stop(Warp& warp, const Instruction& instruction, Lanes lanes) {
  throw fault_of(static_cast<Problem>(instruction.mode), warp, instruction, first_lane(lanes));
}

// The source is the address of the assertion's text.
void fail_assertion(Warp& warp, const Instruction& instruction, Lanes lanes) {
  Fault fault = fault_of(kFailedAssertion, warp, instruction, first_lane(lanes));
  fault.offset = get<s64>(warp.words + instruction.source(0), first_lane(lanes));
  warp.launch.report(fault);
}

// The sources are the addresses of the format, and of the arguments in local memory.
void print(Warp& warp, const Instruction& instruction, Lanes lanes) {
  std::vector<Print>& prints = warp.launch.pass.prints;
  for (int lane : LanesOf(prints.size() < kMostPrints ? lanes : 0)) {
    Print& record =
        prints.emplace_back(Print{get<u64>(warp.words + instruction.source(0), lane), {}});
    const u64 address = get<u64>(warp.words + instruction.source(1), lane);
    const Area* array = address >> 32 == kWindow ? warp.block.array_near(address) : nullptr;
    if (array != nullptr && address - array->address < array->size) {
      const u64 offset = address - array->address;
      const u8* own = array->data + (warp.index * kWarpSize + lane) * array->thread_stride;
      std::copy_n(own + offset, std::min<u64>(kMostPrintedBytes, array->size - offset),
                  record.arguments);
    }
  }
}

}  // namespace

void add_services(OperationTable& table) {
  table["machine.stop"].effect = stop;
  table["machine.fail_assertion"].effect = fail_assertion;
  table["machine.print"].effect = print;
  table["machine.branch"].control = Control::kBranch;
  table["machine.exit"].control = Control::kExit;
  table["machine.active_mask"].control = Control::kActiveMask;
}

}  // namespace ptx
