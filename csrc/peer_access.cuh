// Addressing, waiting for and copying to other ranks, from the primitives of peers.cuh.
#pragma once

namespace ts {

// Ends the kernel. Each one that works with peers includes give_up.cuh, which defines this. The
// others do not, and NVRTC refuses them if any function but a template calls it.
template <typename Text> TS_DEVICE void give_up(Text message, const char* function = "a kernel");

// The one mapping to a peer: how many elements lie between a symmetric address and its namesake at
// rank `peer`. The table has that distance in bytes for each rank from -1, which is this one.
template <int Bytes> TS_DEVICE int64_t peer_distance(uint64_t table, int peer, int ranks) {
  if (uint(peer + 1) > uint(ranks)) give_up("a peer is out of range: it must be -1 or a rank of the group");
  return table_entry(table, peer + 1) / Bytes;
}

enum class Until { eq, ne, ge, le, gt, lt };

template <Until Test, typename T> TS_DEVICE bool has_reached(const T* address, T expected) {
  const T value = from_bits<T>(load_acquire(reinterpret_cast<const typename AtomicTypes<T>::Word*>(address)));
  if constexpr (Test == Until::eq) return value == expected;
  if constexpr (Test == Until::ne) return value != expected;
  if constexpr (Test == Until::ge) return value >= expected;
  if constexpr (Test == Until::le) return value <= expected;
  return Test == Until::gt ? value > expected : value < expected;
}

// A peer that has died must not hold this GPU for ever.
template <typename = void> TS_DEVICE void give_up_after(int64_t start, int milliseconds) {
  if (nanoseconds() - start > milliseconds * 1000000ll) give_up("no signal came within TILESCALE_PEER_TIMEOUT");
}

// Acquires.
template <Until Test, typename T, typename Value> TS_DEVICE void wait_for(const T* address, Value expected, int milliseconds) {
  if (has_reached<Test>(address, T(expected))) return;
  for (const int64_t start = nanoseconds(); !has_reached<Test>(address, T(expected)); pause()) give_up_after(start, milliseconds);
}

TS_DEVICE int* word_of(uint64_t words, int64_t index) { return reinterpret_cast<int*>(words) + index; }

// Each thread keeps `Flying` loads in flight, since one at a time would leave the link idle. More
// than four would spill from the few registers that a producer's warps usually have.
template <int Bytes, int Flying> TS_DEVICE void copy_vectors(uchar* dst, const uchar* src, int count, int thread, int threads) {
  int at = thread;
#pragma unroll 1
  for (; at + (Flying - 1) * threads < count; at += Flying * threads) {
    __align__(16) uchar held[Flying][Bytes];
    for (int i = 0; i < Flying; ++i) copy_vector<Bytes>(held[i], src + int64_t(at) * Bytes + i * threads * Bytes);
    for (int i = 0; i < Flying; ++i) copy_vector<Bytes>(dst + int64_t(at) * Bytes + i * threads * Bytes, held[i]);
  }
#pragma unroll 1
  for (; at < count; at += threads) copy_vector<Bytes>(dst + int64_t(at) * Bytes, src + int64_t(at) * Bytes);
}

// `threads` threads copy `count` neighbouring elements, by 16 bytes if both addresses allow it.
template <int Flying = 4, typename T> TS_DEVICE void copy_run(T* dst, const T* src, int count, int thread, int threads) {
  constexpr int kWidth = 16 / sizeof(T);
  const int wide = is_aligned<16>(dst) && is_aligned<16>(src) ? count / kWidth : 0;
  copy_vectors<16, Flying>(reinterpret_cast<uchar*>(dst), reinterpret_cast<const uchar*>(src), wide, thread, threads);
#pragma unroll 1
  for (int at = wide * kWidth + thread; at < count; at += threads) copy_vector<sizeof(T)>(dst + at, src + at);
}

// The lanes may have written the source, and may go on to signal that the copy is done.
template <int Flying = 4, typename T> TS_DEVICE void copy_run_by_warp(T* dst, const T* src, int count, int lane) {
  sync_warp();
  copy_run<Flying>(dst, src, count, lane, 32);
  sync_warp();
}

}  // namespace ts
