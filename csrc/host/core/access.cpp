// Checks each access for bounds and alignment, and against the asynchronous work in flight.
#include <algorithm>
#include <cstring>

#include "../entry.h"
#include "machine.h"

namespace ts::host {
namespace {

// How far from a buffer a stray address is still blamed on it.
constexpr int64_t kNearby = 1 << 18;

int64_t distance(const void* address, uint64_t from) { return int64_t(reinterpret_cast<uint64_t>(address) - from); }
int64_t distance_into_shared(const void* address) {
  return distance(address, reinterpret_cast<uint64_t>(self->block->shared));
}

const char* loader_name(Chunk::Loader loader) {
  return loader == Chunk::tma ? "a TMA load" : loader == Chunk::cp_async ? "a cp_async" : "a try_cancel";
}

[[noreturn]] void report_hazard(const Thread& culprit, const Block& block, int offset, const char* access) {
  const Chunk& chunk = block.chunks[offset / kChunkBytes];
  const std::string other = chunk.loading         ? text("%s is still writing", loader_name(chunk.loading))
                            : chunk.wgmma_readers ? "a wgmma is still reading"
                                                  : "a TMA store is still reading";
  const std::string owner = &block == culprit.block ? "" : text(" of block %d", block.index);
  fault(culprit, "%s %s%s while %s it.", access, shared_name(offset).c_str(), owner.c_str(), other.c_str());
}

bool in_use(const Chunk& chunk) { return chunk.loading || chunk.wgmma_readers || chunk.store_readers; }

void check_readable(int offset, ushort bytes, const char* access) {
  const Chunk& chunk = self->block->chunks[offset / kChunkBytes];
  if (chunk.loading) report_hazard(*self, *self->block, offset, access);
  const ushort unwritten = bytes & ~chunk.filled;
  if (!unwritten || cluster->launch->allows_unwritten || !cluster->unwritten_read.empty()) return;
  const std::string name = shared_name(offset / kChunkBytes * kChunkBytes + __builtin_ctz(unwritten));
  cluster->unwritten_read = blame(*self, text("%s %s, which nothing has written.", access, name.c_str()));
}

void check_shared_access(int offset, int bytes, bool writes) {
  for (int at = offset; at < offset + bytes; at = (at | (kChunkBytes - 1)) + 1) {
    const ushort mask = ushort(((1u << std::min(offset + bytes - at, kChunkBytes)) - 1) << at % kChunkBytes);
    if (writes) {
      write_chunk(*self, at, "writes", mask);
    } else {
      check_readable(at, mask, "reads");
    }
  }
}

[[noreturn]] void report_stray_access(const void* address, size_t bytes, bool writes) {
  const char* verb = writes ? "writes" : "reads";
  const int64_t into_shared = distance_into_shared(address);
  const Span* nearest = nullptr;
  int64_t least_gap = std::max(-into_shared, into_shared - self->block->shared_bytes);
  for (const Span& tensor : cluster->launch->tensors) {
    const int64_t gap = std::max(-distance(address, tensor.begin), distance(address, tensor.end));
    if (gap < least_gap) nearest = &tensor, least_gap = gap;
  }
  if (least_gap > kNearby) fault(*self, "%s %zu bytes at %p, which is in no tensor.", verb, bytes, address);
  if (!nearest) {
    fault(*self, "%s %zu bytes at byte %lld of shared memory, which has %d.", verb, bytes, into_shared,
          self->block->shared_bytes);
  }
  if (distance(address, nearest->begin) >= 0 && distance(address, nearest->end) + int64_t(bytes) <= 0) {
    fault(*self, "writes to '%s', which the kernel declares that it only reads.", nearest->name);
  }
  fault(*self, "%s %zu bytes at byte %lld of '%s', which has %llu.", verb, bytes, distance(address, nearest->begin),
        nearest->name, nearest->end - nearest->begin);
}

void check_global_access(const void* address, size_t bytes, bool writes) {
  require_previous_kernel_done(writes ? "writes global memory" : "reads global memory");
  const uint64_t begin = reinterpret_cast<uint64_t>(address);
  for (const Span& tensor : cluster->launch->tensors) {
    if (begin >= tensor.begin && begin < tensor.end && bytes <= tensor.end - begin && (tensor.writable || !writes))
      return;
  }
  report_stray_access(address, bytes, writes);
}

}  // namespace

int shared_offset(const void* pointer, int bytes, int alignment, const char* instruction) {
  const int64_t offset = distance_into_shared(pointer);
  const int size = self->block->shared_bytes;
  if (offset < -kNearby || offset > size + kNearby)
    fault(*self, "%s is given %p, which is not in shared memory.", instruction, pointer);
  if (offset < 0 || offset + bytes > size) {
    fault(*self, "%s uses %d bytes at byte %lld of shared memory, which has %d.", instruction, bytes, offset, size);
  }
  if (offset & (alignment - 1)) {
    fault(*self, "%s needs an address aligned to %d bytes, and %s is not.", instruction, alignment,
          shared_name(offset).c_str());
  }
  return int(offset);
}

void check_index(const char* buffer, int dim, int64_t start, int extent, int size) {
  if (start >= 0 && start + extent <= size) return;
  const std::string span = extent == 1 ? text("%lld", start) : text("%lld:%lld", start, start + extent);
  fault(*self, "index %s is outside %s, whose dimension %d has %d elements.", span.c_str(), buffer, dim, size);
}

// An ordinary load or store by the running thread.
void check_access(const void* address, size_t bytes, size_t alignment, bool writes) {
  Thread& thread = *self;
  // Local arrays become registers on the GPU, so their alignment does not matter.
  if (thread.owns(address)) return check_register_access(thread, address, bytes, writes);
  const int64_t offset = distance_into_shared(address);
  const bool is_shared = offset >= 0 && offset + int64_t(bytes) <= thread.block->shared_bytes;
  if (is_shared) {
    check_shared_access(int(offset), int(bytes), writes);
  } else {
    check_global_access(address, bytes, writes);
  }
  if (reinterpret_cast<size_t>(address) & (alignment - 1)) {
    fault(thread, "%s %zu bytes at %s, which is not aligned to %zu bytes.", writes ? "writes" : "reads", bytes,
          (is_shared ? shared_name(int(offset)) : text("global address %p", address)).c_str(), alignment);
  }
}

// Records a write that TMA and wgmma will not see until a proxy fence.
void write_chunk(Thread& writer, int offset, const char* access, ushort bytes) {
  Chunk& chunk = writer.block->chunks[offset / kChunkBytes];
  if (in_use(chunk)) report_hazard(writer, *writer.block, offset, access);
  chunk.writer = ushort(writer.index);
  chunk.filled |= bytes;
  chunk.written_at = ++cluster->time;
}

// The same in another block, whose own threads must then fence.
void write_remote_chunk(Block& target, int offset) {
  Chunk& chunk = target.chunks[offset / kChunkBytes];
  if (in_use(chunk)) report_hazard(*self, target, offset, "writes");
  chunk.writer = ushort(self->index);
  chunk.filled = kWholeChunk;
  chunk.written_at = ++cluster->time;
}

void begin_load(Block& target, int offset, int bytes, Chunk::Loader loader) {
  for (int at = offset; at < offset + bytes; at += kChunkBytes) {
    Chunk& chunk = target.chunks[at / kChunkBytes];
    if (in_use(chunk)) report_hazard(*self, target, at, text("%s overwrites", loader_name(loader)).c_str());
    chunk.loading = loader;
    chunk.written_at = 0;
    chunk.filled = kWholeChunk;
  }
  memset(target.shared + offset, kPoison, bytes);
}

// The proxy fence may be in the writer, or in the reader once it has synchronized with the writer.
Chunk& begin_async_read(int offset, uint64_t reader_fenced_at, const char* access) {
  Block& block = *self->block;
  if (offset < 0 || offset + kChunkBytes > block.shared_bytes) {
    fault(*self, "%s byte %d of shared memory, which has %d.", access, offset, block.shared_bytes);
  }
  Chunk& chunk = block.chunks[offset / kChunkBytes];
  check_readable(offset, kWholeChunk, access);
  if (chunk.written_at > reader_fenced_at && chunk.written_at > block.threads[chunk.writer].proxy_fenced_at) {
    fault(*self, "%s %s, which thread %d wrote with no fence_proxy_async since.", access, shared_name(offset).c_str(),
          chunk.writer);
  }
  return chunk;
}

}  // namespace ts::host
