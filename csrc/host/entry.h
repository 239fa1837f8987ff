// Lets the driver call a kernel without spelling the types of its parameters.
#pragma once

#include "base.h"

namespace ts::host {

TS_EXPORT void read_argument(void* dst, int index, int bytes);

template <int Index, int Bytes> struct Argument {
  template <typename T> operator T() const {
    static_assert(sizeof(T) == Bytes, "a parameter of the kernel does not match KernelSpec.args");
    T value;
    read_argument(&value, Index, Bytes);
    return value;
  }
};

}  // namespace ts::host
