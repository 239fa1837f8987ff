// Atomics of any type, from those on words. An overload with an instruction of its own wins.
#pragma once

namespace ts {

// `Word` has a type's bits, and `Number` is what it is computed in.
template <typename T, int Bytes = sizeof(T)> struct AtomicTypes { using Word = ushort; using Number = float; };
template <typename T> struct AtomicTypes<T, 4> { using Word = uint; using Number = T; };
template <typename T> struct AtomicTypes<T, 8> { using Word = uint64_t; using Number = T; };

template <typename T> TS_DEVICE T atomic_load(const T* address) {
  return from_bits<T>(load_word(reinterpret_cast<const typename AtomicTypes<T>::Word*>(address)));
}

template <typename T, typename Value> TS_DEVICE void atomic_store(T* address, Value value) {
  using Word = typename AtomicTypes<T>::Word;
  store_word(reinterpret_cast<Word*>(address), from_bits<Word>(T(value)));
}

enum class Update { add, max, min };

// Comparing bits, and not numbers, lets the loop end on a NaN.
template <Update Kind, typename T> TS_DEVICE T atomic_update(T* address, T value) {
  using Word = typename AtomicTypes<T>::Word;
  using Number = typename AtomicTypes<T>::Number;
  Word* const word = reinterpret_cast<Word*>(address);
  for (Word expected = load_word(word);;) {
    const T old = from_bits<T>(expected);
    const Number a = Number(old), b = Number(value);
    const T updated = T(Kind == Update::add ? a + b : Kind == Update::max ? max(a, b) : min(a, b));
    const Word seen = compare_and_swap(word, expected, from_bits<Word>(updated));
    if (seen == expected) return old;
    expected = seen;
  }
}

template <typename T> TS_DEVICE T atomic_add(T* address, T value) { return atomic_update<Update::add>(address, value); }
template <typename T> TS_DEVICE T atomic_max(T* address, T value) { return atomic_update<Update::max>(address, value); }
template <typename T> TS_DEVICE T atomic_min(T* address, T value) { return atomic_update<Update::min>(address, value); }

}  // namespace ts
