// Twins of device/thread.cuh.
#pragma once

#include "base.h"

namespace ts {

namespace host {
TS_EXPORT void named_barrier(int id, int threads, bool waits);
TS_EXPORT void grow_registers(int count);
TS_EXPORT void shrink_registers(int count);
TS_EXPORT void count_loop_step();
TS_EXPORT void print(const char* format, ...);
TS_EXPORT uint64_t shuffle_xor(uint64_t bits, int mask);
}  // namespace host

TS_EXPORT int thread_index();
TS_EXPORT int block_index();
TS_EXPORT int block_count();
TS_EXPORT int warp_index();
TS_EXPORT bool elect_one();

template <typename T> T shuffle_xor(T value, int mask) {
  if constexpr (sizeof(T) == 8) {
    return __builtin_bit_cast(T, host::shuffle_xor(__builtin_bit_cast(uint64_t, value), mask));
  } else {
    return __builtin_bit_cast(T, uint(host::shuffle_xor(__builtin_bit_cast(uint, value), mask)));
  }
}

TS_EXPORT bool any_lane(bool holds);
TS_EXPORT void sync_warp();
TS_EXPORT void sync_block();

template <int Threads> struct NamedBarrier {
  static_assert(Threads > 0 && Threads % 32 == 0, "a named barrier counts whole warps");
  static void sync(int id) { host::named_barrier(id, Threads, true); }
  static void arrive(int id) { host::named_barrier(id, Threads, false); }
};

TS_EXPORT void cluster_arrive();
inline void cluster_arrive_relaxed() { cluster_arrive(); }
TS_EXPORT void cluster_wait();

template <int Count> void grow_registers() { host::grow_registers(Count); }
template <int Count> void shrink_registers() { host::shrink_registers(Count); }

TS_EXPORT void fail(const char* message, const char* function);
inline void trap(const char* message, const char* function) { fail(message, function); }

template <typename... Args> void print(const char* format, Args... args) { host::print(format, args...); }

// Orders events within a cluster. It does not measure time.
TS_EXPORT int64_t clock();

TS_EXPORT void* shared_memory(int byte_offset);
TS_EXPORT uint shared_address(const void* pointer);

}  // namespace ts
