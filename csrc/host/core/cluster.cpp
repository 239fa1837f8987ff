// The life of a cluster: its blocks and threads from launch to exit.
#include <sys/mman.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "../entry.h"
#include "machine.h"

namespace ts::host {
namespace {

// The driver refuses a frame above the GPU's 512 KiB. The odd size spreads the stacks over cache sets.
constexpr size_t kStackBytes = 640 * 1024 + 4096 + 320;
constexpr int kRegisterFile = 65536;

// Kept between launches, since touching fresh pages costs more than a small kernel does.
class Stacks {
 public:
  ~Stacks() { release(); }

  char* reserve(size_t count) {
    if (count * kStackBytes <= bytes_) return memory_;
    release();
    void* memory =
        mmap(nullptr, count * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    bytes_ = count * kStackBytes;
    madvise(memory, bytes_, MADV_NOHUGEPAGE);  // Only the top of each stack should become resident.
    return memory_ = static_cast<char*>(memory);
  }

 private:
  void release() {
    if (bytes_) munmap(memory_, bytes_);
    bytes_ = 0;
  }

  char* memory_ = nullptr;
  size_t bytes_ = 0;
};

thread_local Stacks stacks;

[[noreturn]] void run_thread() {
  cluster->launch->kernel();
  Block& block = *self->block;
  if (!self->warp->wgmmas.empty()) fault(*self, "exits with a wgmma still pending; wgmma_wait is missing.");
  leave_warp();
  if (!self->warp->live) {
    if (--block.live_warps == 0) {
      if (block.sends_in_flight) fault(*self, "the block exits while a store from its cluster has yet to land in it.");
      check_tma_at_exit(block);
      check_waited_at_exit(block);
      check_registers_at_exit(block);
    }
    release_barriers_held_by_exited_warp(block);
  }
  run_others_for_good();
}

void allocate_shared(Block& block, int bytes) {
  block.shared_bytes = bytes;
  block.storage.assign(bytes + 1024, kPoison);
  block.shared = block.storage.data() + -reinterpret_cast<size_t>(block.storage.data()) % 1024;
  block.chunks.resize((bytes + kChunkBytes - 1) / kChunkBytes);
}

void create_threads(Block& block, int count, char* stack) {
  block.live_warps = (count + kWarpSize - 1) / kWarpSize;
  block.threads.resize(count);
  block.warps.resize(block.live_warps);
  block.warpgroups.resize((block.live_warps + kWarpgroupWarps - 1) / kWarpgroupWarps);
  for (int index = 0; index < count; ++index, stack += kStackBytes) {
    Thread& thread = block.threads[index];
    Warp& warp = block.warps[index / kWarpSize];
    thread.index = index;
    thread.warp = &warp;
    thread.block = &block;
    thread.stack_begin = stack;
    thread.stack_end = stack + kStackBytes;
    thread.fiber.prepare(stack, kStackBytes, run_thread);
    if (thread.lane() == 0) {
      warp.lanes = &thread;
      warp.index = index / kWarpSize;
      warp.live = 0;
      // Registers come in eights, so a thread with the most, 255, holds 256.
      warp.registers = std::min(kRegisterFile / count / 8 * 8, 256);
      cluster->warps.push_back(&warp);
    }
    warp.ready = warp.live |= thread.lane_bit();
  }
}

void run_cluster(const Launch& launch, int first_block) {
  char* const stack = stacks.reserve(size_t(launch.cluster_size) * launch.threads);
  if (!stack) {
    cluster->outcome = Outcome::fault;
    cluster->report =
        text("cannot map stacks for %d threads: %s.", launch.cluster_size * launch.threads, strerror(errno));
    return;
  }
  cluster->launch = &launch;
  cluster->random_state = launch.seed ^ uint64_t(first_block) << 32;
  cluster->started = std::chrono::steady_clock::now();
  cluster->blocks.resize(launch.cluster_size);
  for (int rank = 0; rank < launch.cluster_size; ++rank) {
    Block& block = cluster->blocks[rank];
    block.rank = rank;
    block.index = first_block + rank;
    allocate_shared(block, launch.shared_bytes);
    create_threads(block, launch.threads, stack + size_t(rank) * launch.threads * kStackBytes);
  }
  self = nullptr;
  self = next_thread();
  cluster->caller.switch_to(self->fiber);
  if (cluster->outcome == Outcome::finished) write_stores_to_global();
}

}  // namespace

void read_argument(void* dst, int index, int bytes) { memcpy(dst, cluster->launch->arguments[index], bytes); }

}  // namespace ts::host

ts::host::Outcome ts_run_cluster(const ts::host::Launch* launch, int first_block, char* report, int report_bytes) {
  ts::host::Cluster state;
  ts::host::cluster = &state;
  ts::host::run_cluster(*launch, first_block);
  snprintf(report, report_bytes, "%s", state.report.c_str());
  return state.outcome;
}
