// Twins of device/memory.cuh.
#pragma once

#include "base.h"

namespace ts {

namespace host {
TS_EXPORT void copy_vector(void* dst, const void* src, int bytes);
TS_EXPORT void cp_async_wait(int pending);
}

template <int Bytes> void copy_vector(void* dst, const void* src) {
  static_assert(Bytes == 1 || Bytes == 2 || Bytes == 4 || Bytes == 8 || Bytes == 16, "no vector has this size");
  host::copy_vector(dst, src, Bytes);
}

template <int Bytes> bool is_aligned(const void* address) { return reinterpret_cast<uint64_t>(address) % Bytes == 0; }

template <int Bytes> void load_vector(void* dst, const void* src, bool wanted) {
  static_assert(Bytes == 8 || Bytes == 16, "no predicated load has this size");
  const uchar zeros[Bytes] = {};
  host::copy_vector(dst, wanted ? src : zeros, Bytes);
}

template <typename T> void widen_pair(float* dst, const T* pair) { dst[0] = float(pair[0]), dst[1] = float(pair[1]); }

TS_EXPORT void cp_async(void* dst, const void* src, int valid_bytes);

inline void cp_async_whole(void* dst, int further_bytes, const void* src, bool inside, bool wanted) {
  if (wanted) cp_async(static_cast<uchar*>(dst) + further_bytes, src, inside ? 16 : 0);
}

TS_EXPORT void cp_async_arrive(uint64_t* barrier);
TS_EXPORT void cp_async_wait_all();
TS_EXPORT void cp_async_commit();
template <int Pending> void cp_async_wait() { host::cp_async_wait(Pending); }

TS_EXPORT void stmatrix(void* row, uint m0, uint m1, uint m2, uint m3);
TS_EXPORT void fence_proxy_async();

}  // namespace ts
