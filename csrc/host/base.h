// What both a kernel and the core need in order to declare the twins.
#pragma once

#define TS_DEVICE inline
#define TS_EXPORT __attribute__((visibility("default")))

namespace ts {

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;

}  // namespace ts
