// Reaching other GPUs' memory. Only the scope `sys` takes in another GPU's threads: at `gpu`, two
// ranks' accesses to one flag would be a data race, and would order nothing.
#pragma once

namespace ts {

// The table never changes, so the compiler may hoist this load and share it.
TS_DEVICE int64_t table_entry(uint64_t table, int index) {
  int64_t entry;
  asm("ld.global.nc.s64 %0, [%1];" : "=l"(entry) : "l"(reinterpret_cast<const int64_t*>(table) + index));
  return entry;
}

// TMA reads through the async proxy, which an acquire alone does not order after a thread's store.
TS_DEVICE void fence_proxy_global() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// Before a relaxed store it makes a release, and after a relaxed load an acquire. It is cumulative,
// so it also covers the accesses of threads that this one has met at a barrier.
TS_DEVICE void fence_system() {
  asm volatile("fence.acq_rel.sys;" ::: "memory");
  fence_proxy_global();
}

// Unlike a fence, this does not wait for earlier stores, which may be crossing NVLink.
TS_DEVICE uint load_acquire(const uint* address) {
  uint word;
  asm volatile("ld.acquire.sys.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}
TS_DEVICE uint64_t load_acquire(const uint64_t* address) {
  uint64_t word;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

// 16 bytes that are read once, if `wanted`, and zeros if not. L1 keeps no line for them: what shared
// memory leaves of it would limit the loads in flight.
TS_DEVICE void load_uncached(void* dst, const void* src, bool wanted) {
  uint4 words = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(src), "r"(int(wanted))
               : "memory");
  *static_cast<uint4*>(dst) = words;
}

// Atomic updates continue a release sequence, so whoever acquires the total sees every adder's data.
TS_DEVICE void count_release(int* counter) {
  asm volatile("red.release.sys.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// For a thread of this GPU, whose own release then carries the data to the peers.
TS_DEVICE void count_within_gpu(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

TS_DEVICE void store_release(int* word, int value) {
  asm volatile("st.release.sys.global.b32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

template <typename T> TS_DEVICE T atomic_add_system(T* address, T value) { return atomicAdd_system(address, value); }
TS_DEVICE int64_t atomic_add_system(int64_t* address, int64_t value) {
  return atomicAdd_system(reinterpret_cast<uint64_t*>(address), uint64_t(value));
}

// A clock that goes on while the kernel is preempted.
TS_DEVICE int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Leaves the issue slots and L2 to others between two polls.
TS_DEVICE void pause() { asm volatile("nanosleep.u32 100;"); }
TS_DEVICE void pause_for(int64_t span) {
  for (const int64_t start = nanoseconds(); nanoseconds() - start < span;) pause();
}

}  // namespace ts
