// Who a thread is, and how threads meet. Grids and blocks are always one-dimensional.
#pragma once

namespace ts {

TS_DEVICE int thread_index() { return threadIdx.x; }
TS_DEVICE int block_index() { return blockIdx.x; }
TS_DEVICE int block_count() { return gridDim.x; }

// The shuffle tells ptxas that the value is uniform, which keeps descriptors in uniform registers.
TS_DEVICE int warp_index() { return __shfl_sync(0xffffffff, int(threadIdx.x) / 32, 0); }

// True in one lane of a converged warp, and in the same lane every time.
TS_DEVICE bool elect_one() {
  uint elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// The value of the lane whose number differs from this one's in the bits of `mask`.
template <typename T> TS_DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(0xffffffff, value, mask); }

// Whether it holds in some lane of the warp, all of which must ask.
TS_DEVICE bool any_lane(bool holds) { return __any_sync(0xffffffff, holds); }

TS_DEVICE void sync_warp() { __syncwarp(); }
TS_DEVICE void sync_block() { __syncthreads(); }

// `Threads` counts those that arrive and those that wait. Id 0 belongs to sync_block.
template <int Threads> struct NamedBarrier {
  static TS_DEVICE void sync(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory"); }
  static TS_DEVICE void arrive(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(Threads) : "memory"); }
};

TS_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
TS_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
TS_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The whole warpgroup must call these. Growing blocks until other warpgroups have shrunk enough.
template <int Count> TS_DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> TS_DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

// Ends the kernel as a failed `assert` does: the driver prints the message, and the context is lost.
TS_DEVICE void fail(const char* message, const char* function) { __assertfail(message, "tile program", 0, function, 1); }

// Ends the kernel with no message. `fail` makes a call, for which ptxas serializes every wgmma.
TS_DEVICE void trap(const char*, const char*) { __trap(); }

// The text appears when the host next waits for the device.
template <typename... Args> TS_DEVICE void print(const char* format, Args... args) { printf(format, args...); }

// Cycles of this multiprocessor's clock.
TS_DEVICE int64_t clock() {
  int64_t cycles;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(cycles)::"memory");
  return cycles;
}

// The block's dynamic shared memory, which starts on a 1024-byte boundary.
TS_DEVICE void* shared_memory(int byte_offset) {
  extern __shared__ __align__(1024) uchar dynamic_shared[];
  return dynamic_shared + byte_offset;
}

TS_DEVICE uint shared_address(const void* pointer) { return uint(__cvta_generic_to_shared(pointer)); }

}  // namespace ts
