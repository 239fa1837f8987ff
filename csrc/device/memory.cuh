// Loads and stores that threads perform themselves.
#pragma once

namespace ts {

template <int Bytes> struct Vector;
template <> struct Vector<1> { using Type = uchar; };
template <> struct Vector<2> { using Type = ushort; };
template <> struct Vector<4> { using Type = uint; };
template <> struct Vector<8> { using Type = uint2; };
template <> struct Vector<16> { using Type = uint4; };

// One access of `Bytes` bytes. Both addresses are multiples of `Bytes`.
template <int Bytes> TS_DEVICE void copy_vector(void* dst, const void* src) {
  using Type = typename Vector<Bytes>::Type;
  *static_cast<Type*>(dst) = *static_cast<const Type*>(src);
}

template <int Bytes> TS_DEVICE bool is_aligned(const void* address) {
  return reinterpret_cast<uint64_t>(address) % Bytes == 0;
}

// Loads from global memory into registers if `wanted`, and gives zeros if not. With a branch in
// place of the predicate, each load would be waited for before the next is issued.
template <int Bytes> TS_DEVICE void load_vector(void* dst, const void* src, bool wanted);

template <> TS_DEVICE void load_vector<8>(void* dst, const void* src, bool wanted) {
  uint2 words = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(words.x), "+r"(words.y)
               : "l"(src), "r"(int(wanted))
               : "memory");
  *static_cast<uint2*>(dst) = words;
}

template <> TS_DEVICE void load_vector<16>(void* dst, const void* src, bool wanted) {
  uint4 words = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(src), "r"(int(wanted))
               : "memory");
  *static_cast<uint4*>(dst) = words;
}

// Two neighbouring 16-bit registers as floats. It is volatile so that the compiler repeats it, and
// does not keep twice the registers alive from an earlier use.
TS_DEVICE void widen_pair(float* dst, const nv_bfloat16* pair) {
  asm volatile("shl.b32 %0, %2, 16; and.b32 %1, %2, 0xffff0000;"
               : "=f"(dst[0]), "=f"(dst[1])
               : "r"(*reinterpret_cast<const uint*>(pair)));
}

TS_DEVICE void widen_pair(float* dst, const half* pair) {
  asm volatile("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
               : "=f"(dst[0]), "=f"(dst[1])
               : "r"(*reinterpret_cast<const uint*>(pair)));
}

// Copies 16 aligned bytes from global to shared memory: the first `valid_bytes`, then zeros.
TS_DEVICE void cp_async(void* dst, const void* src, int valid_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(dst)), "l"(src), "r"(valid_bytes)
               : "memory");
}

// If `wanted`, copies all 16 bytes to `further_bytes` past `dst`, or zeros unless `inside`. A count of
// bytes would cost five more instructions.
TS_DEVICE void cp_async_whole(void* dst, int further_bytes, const void* src, bool inside, bool wanted) {
  asm volatile(
      "{ .reg .pred ignored, wanted; setp.eq.b32 ignored, %2, 0; setp.ne.b32 wanted, %3, 0;\n"
      "  @wanted cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(shared_address(dst) + further_bytes),
      "l"(src), "r"(int(inside)), "r"(int(wanted))
      : "memory");
}

// One arrival on `barrier`, once this thread's earlier cp_async copies have landed.
TS_DEVICE void cp_async_arrive(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

TS_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// This thread's copies since its last commit become a group, even if there are none.
TS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when all but this thread's newest `Pending` groups have landed.
template <int Pending> TS_DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// A warp stores four 8x8 matrices of 16-bit values. Lanes 8j to 8j+7 give the rows of matrix j.
TS_DEVICE void stmatrix(void* row, uint m0, uint m1, uint m2, uint m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(m0),
               "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

// Orders this thread's shared-memory accesses before those of TMA and wgmma.
TS_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ts
