// Relaxed atomics on global or shared memory. Each update returns what the element held.
#pragma once

namespace ts {

TS_DEVICE void fence_memory() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
TS_DEVICE void fence_sequential() { asm volatile("fence.sc.gpu;" ::: "memory"); }

// A volatile access is a relaxed one.
template <typename Word> TS_DEVICE Word load_word(const Word* address) { return *static_cast<const volatile Word*>(address); }
template <typename Word> TS_DEVICE void store_word(Word* address, Word value) { *static_cast<volatile Word*>(address) = value; }
template <typename Word> TS_DEVICE Word compare_and_swap(Word* address, Word expected, Word desired) {
  return atomicCAS(address, expected, desired);
}

// The updates that have an instruction. atomic_updates.cuh builds the others.
#define TS_ATOMIC(name, function, T) \
  TS_DEVICE T atomic_##name(T* address, T value) { return function(address, value); }
#define TS_EXTREMES(T) TS_ATOMIC(max, atomicMax, T) TS_ATOMIC(min, atomicMin, T)
TS_ATOMIC(add, atomicAdd, float)
TS_ATOMIC(add, atomicAdd, double)
TS_ATOMIC(add, atomicAdd, int)
TS_ATOMIC(add, atomicAdd, uint)
TS_ATOMIC(add, atomicAdd, uint64_t)
TS_EXTREMES(int)
TS_EXTREMES(uint)
TS_EXTREMES(int64_t)
TS_EXTREMES(uint64_t)
#undef TS_EXTREMES
#undef TS_ATOMIC

TS_DEVICE int64_t atomic_add(int64_t* address, int64_t value) {
  return atomicAdd(reinterpret_cast<uint64_t*>(address), uint64_t(value));
}

TS_DEVICE half atomic_add(half* address, half value) {
  asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(value.bits) : "l"(address) : "memory");
  return value;
}

#if __CUDA_ARCH__ >= 900
TS_DEVICE nv_bfloat16 atomic_add(nv_bfloat16* address, nv_bfloat16 value) {
  asm volatile("atom.add.noftz.bf16 %0, [%1], %0;" : "+h"(value.bits) : "l"(address) : "memory");
  return value;
}
#endif

}  // namespace ts
