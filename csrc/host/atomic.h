// Twins of device/atomic.cuh. Every update comes from atomic_updates.cuh.
#pragma once

#include "base.h"

namespace ts {

namespace host {
TS_EXPORT uint64_t compare_and_swap(void* address, int bytes, uint64_t expected, uint64_t desired);
}

// A launch's threads take turns on one host thread, so their accesses are in order already.
inline void fence_memory() {}
inline void fence_sequential() {}

template <typename Word> Word load_word(const Word* address) { return *static_cast<const volatile Word*>(address); }
template <typename Word> void store_word(Word* address, Word value) { *static_cast<volatile Word*>(address) = value; }
template <typename Word> Word compare_and_swap(Word* address, Word expected, Word desired) {
  return Word(host::compare_and_swap(address, sizeof(Word), expected, desired));
}

}  // namespace ts
