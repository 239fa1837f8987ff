// Kernels are compiled with -fsanitize=thread, which puts a call before each load and store. They
// are linked against these functions in place of the sanitizer's runtime.
#include <cstring>

#include "machine.h"

using ts::host::check_access;

// Compilers also use the 16-byte hooks for objects that are aligned to 8.
#define TS_ACCESS_HOOKS(bytes, alignment)                                                                \
  TS_EXPORT void __tsan_read##bytes(void* address) { check_access(address, bytes, alignment, false); }   \
  TS_EXPORT void __tsan_write##bytes(void* address) { check_access(address, bytes, alignment, true); }   \
  TS_EXPORT void __tsan_unaligned_read##bytes(void* address) { check_access(address, bytes, 1, false); } \
  TS_EXPORT void __tsan_unaligned_write##bytes(void* address) { check_access(address, bytes, 1, true); }

extern "C" {

TS_ACCESS_HOOKS(1, 1)
TS_ACCESS_HOOKS(2, 2)
TS_ACCESS_HOOKS(4, 4)
TS_ACCESS_HOOKS(8, 8)
TS_ACCESS_HOOKS(16, 8)

TS_EXPORT void __tsan_read_range(void* address, size_t bytes) { check_access(address, bytes, 1, false); }
TS_EXPORT void __tsan_write_range(void* address, size_t bytes) { check_access(address, bytes, 1, true); }

TS_EXPORT void* __tsan_memset(void* dst, int value, size_t bytes) {
  check_access(dst, bytes, 1, true);
  return memset(dst, value, bytes);
}

// The source may be one of the kernel's constants, which lie outside every tensor.
TS_EXPORT void* __tsan_memmove(void* dst, const void* src, size_t bytes) {
  check_access(dst, bytes, 1, true);
  return memmove(dst, src, bytes);
}

TS_EXPORT void* __tsan_memcpy(void* dst, const void* src, size_t bytes) { return __tsan_memmove(dst, src, bytes); }

TS_EXPORT void __tsan_init() {}

// From -fsanitize=integer-divide-by-zero. Without it, the CPU's trap would end the process.
TS_EXPORT void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  ts::host::fault(*ts::host::self, "divides an integer by zero.");
}

}  // extern "C"

#undef TS_ACCESS_HOOKS
