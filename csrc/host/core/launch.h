// What the Python driver passes in. runtime/emulator/abi.py mirrors these layouts.
#pragma once

#include "../base.h"

namespace ts::host {

// A role's warps, a block of shared memory, or a tensor's bytes.
struct Span {
  const char* name;
  uint64_t begin, end;
  bool writable;
};

struct Spans {
  const Span* items;
  int count;
  const Span* begin() const { return items; }
  const Span* end() const { return items + count; }
};

constexpr uint kTensorMapTag = 0x70616d74;

// Innermost dimension first.
struct TensorMap {
  uchar* address;
  int64_t shape[5], stride_bytes[5];
  int box[5];
  int rank, element_bytes, swizzle_bytes;
  uint tag;
  bool writable, to_tf32;
};
static_assert(sizeof(TensorMap) == 128);

struct Launch {
  void (*kernel)();
  const char* const* arguments;
  int blocks, threads, cluster_size, shared_bytes;
  Spans roles, shared, tensors;
  uint64_t seed;
  double timeout_seconds;
  int* next_block;  // The first that has neither started nor been cancelled.
  bool dependent;   // The kernel before it may still be running.
  bool allows_unwritten;
};

enum class Outcome : int { finished, fault, deadlock };

}  // namespace ts::host

// Runs one cluster to its end. Any outcome but `finished` leaves its reason in `report`.
extern "C" TS_EXPORT ts::host::Outcome ts_run_cluster(const ts::host::Launch* launch, int first_block, char* report,
                                                      int report_bytes);
