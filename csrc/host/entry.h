// What the driver adds to a kernel: a call that need not spell the types of its parameters, and checks.
#pragma once

#include "base.h"

namespace ts::host {

TS_EXPORT void read_argument(void* dst, int index, int bytes);
TS_EXPORT void at(int place);
TS_EXPORT void check_index(const char* buffer, int dim, int64_t start, int extent, int size);

template <int Index, int Bytes> struct Argument {
  template <typename T> operator T() const {
    static_assert(sizeof(T) == Bytes, "a parameter of the kernel does not match KernelSpec.args");
    T value;
    read_argument(&value, Index, Bytes);
    return value;
  }
};

}  // namespace ts::host
