// The ordering rules of wgmma. One holds its operands from the moment that a warp issues it, and
// runs, for the whole warpgroup, only when a wait can go no further without it.
#include "../wgmma.h"

#include <cstring>

#include "multiply.h"

namespace ts::host {
namespace {

constexpr size_t kARegisterBytes = 4 * sizeof(uint);

struct WgmmaOperands {
  WgmmaInstruction instruction;
  float* d;
  const uint* a;
};

bool operator==(const SharedOperand& x, const SharedOperand& y) {
  return x.descriptor == y.descriptor && x.mn_major == y.mn_major && x.format == y.format;
}

void require_same(const WgmmaInstruction& x, const WgmmaInstruction& y, const Thread& thread) {
  if (x.n == y.n && x.a_in_registers == y.a_in_registers && x.accumulates == y.accumulates && x.a == y.a &&
      x.b == y.b) {
    return;
  }
  fault(thread, "issues a wgmma whose shape, descriptors or flags differ from those of others in its warpgroup.");
}

size_t accumulator_bytes(const WgmmaInstruction& instruction) { return instruction.n / 2 * sizeof(float); }

bool overlap(const void* x, size_t x_bytes, const void* y, size_t y_bytes) {
  return static_cast<const char*>(x) < static_cast<const char*>(y) + y_bytes &&
         static_cast<const char*>(y) < static_cast<const char*>(x) + x_bytes;
}

// Calls visit(index into Thread::unfenced_words) for each word of a local array.
template <typename Visit> void for_each_word(const Thread& thread, const void* address, size_t bytes, Visit visit) {
  const size_t depth = thread.stack_end - static_cast<const char*>(address);
  const size_t last = std::min<size_t>((depth - 1) / 4, kTrackedWords - 1);
  for (size_t word = (depth - bytes) / 4; word <= last; ++word) visit(word);
}

void check_operand_registers(const Thread& thread, const void* registers, size_t bytes, const char* name) {
  if (!thread.owns(registers)) fault(thread, "gives wgmma %s outside its own registers.", name);
  if (!thread.wrote_since_wgmma_fence) return;
  for_each_word(thread, registers, bytes, [&](size_t word) {
    if (thread.unfenced_words[word]) fault(thread, "issues a wgmma with no wgmma_fence since it wrote %s.", name);
  });
}

Warpgroup& own_warpgroup() { return self->block->warpgroups[self->warp->index / kWarpgroupWarps]; }

// A warp reads all of B but only its own rows of A, which it may therefore have written itself.
void hold_shared_operands(const WgmmaInstruction& instruction, bool first_warp) {
  uint64_t fenced_at = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) fenced_at = std::max(fenced_at, self->warp->lanes[lane].proxy_fenced_at);
  const auto hold = [&](const SharedOperand& operand, int first_row, int rows) {
    if (!operand.is_modelled()) {
      fault(*self, "gives wgmma the descriptor %#llx; the emulator only models swizzled tiles with base offset 0.",
            operand.descriptor);
    }
    operand.for_each_chunk(first_row, rows, [&](int offset, int, int) {
      ++begin_async_read(offset, fenced_at, "a wgmma reads").wgmma_readers;
    });
  };
  if (!instruction.a_in_registers) hold(instruction.a, self->warp->index % kWarpgroupWarps * kWarpRows, kWarpRows);
  if (first_warp) hold(instruction.b, 0, instruction.n);
}

void issue(const WgmmaInstruction& instruction) {
  Warp& warp = *self->warp;
  Warpgroup& group = own_warpgroup();
  require_whole_warp("wgmma");
  if (!warp.wgmma_fenced) fault(*self, "issues a wgmma with no wgmma_fence before it.");
  const size_t position = warp.wgmmas_issued++ - group.wgmmas_gathered;
  if (position == group.gathering.size()) {
    group.gathering.push_back(std::make_shared<Wgmma>());
    group.gathering.back()->instruction = instruction;
  }
  Wgmma& wgmma = *group.gathering[position];
  warp.wgmmas.push_back({group.gathering[position], warp.wgmma_groups});
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Thread& thread = warp.lanes[lane];
    const auto& operands = *static_cast<const WgmmaOperands*>(thread.operands);
    require_same(operands.instruction, wgmma.instruction, thread);
    Wgmma::Registers& registers = wgmma.registers[thread.index % kWarpgroupThreads];
    registers.d = operands.d;
    registers.a = operands.a;
    if (operands.a) memcpy(registers.a_values, operands.a, kARegisterBytes);
  }
  hold_shared_operands(instruction, wgmma.warps_issued == 0);
  if (++wgmma.warps_issued < kWarpgroupWarps) return;
  group.gathering.erase(group.gathering.begin());
  ++group.wgmmas_gathered;
  wake(group.waiters);
}

void finish(Wgmma& wgmma, Block& block) {
  multiply(wgmma, block.shared);
  const auto release = [&](int offset, int, int) { --block.chunks[offset / kChunkBytes].wgmma_readers; };
  if (!wgmma.instruction.a_in_registers) wgmma.instruction.a.for_each_chunk(0, kWgmmaM, release);
  wgmma.instruction.b.for_each_chunk(0, wgmma.instruction.n, release);
  wgmma.finished = true;
}

void retire_all_but(int pending) {
  Warp& warp = *self->warp;
  auto end = warp.wgmmas.begin();
  while (end != warp.wgmmas.end() && end->group < warp.wgmma_groups - pending) ++end;
  if (end == warp.wgmmas.begin()) return;
  const Wgmma& newest = *end[-1].wgmma;
  wait_until(
      own_warpgroup().waiters, [&] { return newest.warps_issued == kWarpgroupWarps; },
      [&] { return text("in wgmma_wait for a wgmma that only %d of 4 warps have issued", newest.warps_issued); });
  if (!newest.finished) linger(self->block->rank);
  for (auto issued = warp.wgmmas.begin(); issued != end; ++issued) {
    if (!issued->wgmma->finished) finish(*issued->wgmma, *self->block);
  }
  warp.wgmmas.erase(warp.wgmmas.begin(), end);
}

}  // namespace

void wgmma(float* d, const uint* a, int n, Format a_format, Format b_format, bool a_transposed, bool b_transposed,
           uint64_t a_descriptor, uint64_t b_descriptor, bool accumulates) {
  const SharedOperand left{a_descriptor, a_transposed, a_format}, right{b_descriptor, b_transposed, b_format};
  WgmmaOperands operands{{n, a != nullptr, accumulates, left, right}, d, a};
  check_operand_registers(*self, d, accumulator_bytes(operands.instruction), "the accumulators");
  if (a) check_operand_registers(*self, a, kARegisterBytes, "the A registers");
  self->operands = &operands;
  as_warp("wgmma", [&] { issue(operands.instruction); });
}

void wgmma_wait(int pending) {
  as_warp("wgmma_wait", [&] { retire_all_but(pending); });
}

void check_register_access(Thread& thread, const void* address, size_t bytes, bool writes) {
  for (const Warp::Issued& issued : thread.warp->wgmmas) {
    const Wgmma::Registers& held = issued.wgmma->registers[thread.index % kWarpgroupThreads];
    if (overlap(address, bytes, held.d, accumulator_bytes(issued.wgmma->instruction))) {
      fault(thread, "%s an accumulator of a pending wgmma; wgmma_commit or wgmma_wait is missing.",
            writes ? "writes" : "reads");
    }
    if (writes && held.a && overlap(address, bytes, held.a, kARegisterBytes)) {
      fault(thread, "writes an A register of a pending wgmma; wgmma_commit or wgmma_wait is missing.");
    }
  }
  // Until the first fence, any wgmma is a fault anyway.
  if (!writes || !thread.warp->wgmma_fenced) return;
  thread.wrote_since_wgmma_fence = true;
  for_each_word(thread, address, bytes, [&](size_t word) { thread.unfenced_words[word] = true; });
}

}  // namespace ts::host

namespace ts {

using namespace host;

void wgmma_fence() {
  if (self->wrote_since_wgmma_fence) self->unfenced_words.reset();
  self->wrote_since_wgmma_fence = false;
  as_warp("wgmma_fence", [] { self->warp->wgmma_fenced = true; });
}

void wgmma_commit() {
  as_warp("wgmma_commit", [] { ++self->warp->wgmma_groups; });
}

}  // namespace ts
