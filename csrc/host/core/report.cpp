// Faults and deadlocks, in the names of the kernel's roles and shared buffers.
#include <cstdarg>
#include <cstdio>

#include "../entry.h"
#include "machine.h"

namespace ts::host {
namespace {

std::string format_text(const char* format, va_list values) {
  char buffer[1024];
  vsnprintf(buffer, sizeof buffer, format, values);
  return buffer;
}

// Buffers with separate lifetimes can share bytes, so an offset can have several names.
std::string name_offset(int offset, const char* format, int unit) {
  std::string names;
  for (const Span& span : cluster->launch->shared) {
    if (uint64_t(offset) < span.begin || uint64_t(offset) >= span.end) continue;
    names += (names.empty() ? "" : " or ") + std::string(span.name) + text(format, int(offset - span.begin) / unit);
  }
  return names.empty() ? text("shared byte %d", offset) : names;
}

std::string role_of(const Thread& thread) {
  std::string name = text("block %d", thread.block->index);
  for (const Span& role : cluster->launch->roles) {
    if (role.begin <= uint64_t(thread.warp->index) && uint64_t(thread.warp->index) < role.end) {
      name += text(", role '%s'", role.name);
    }
  }
  return name;
}

// The driver puts the tile program's line in place of the number.
std::string place_of(const Thread& thread) { return thread.place < 0 ? "" : text("\f%d\f", thread.place); }

std::string state_of(const Thread& thread) {
  const Warp& warp = *thread.warp;
  if (!(warp.live & thread.lane_bit())) return "exited";
  const Thread& acting = warp.leader ? *warp.leader : thread;
  if (acting.reason) return "waiting " + (*acting.reason)() + place_of(acting);
  if (!warp.leader && warp.gathered & thread.lane_bit())
    return text("waiting in %s for the other lanes", warp.instruction) + place_of(thread);
  return "running" + place_of(thread);
}

}  // namespace

std::string text(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::string result = format_text(format, values);
  va_end(values);
  return result;
}

std::string blame(const Thread& culprit, const std::string& action) {
  return role_of(culprit) + text(", thread %d: ", culprit.index) + action + place_of(culprit);
}

void fault(const Thread& culprit, const char* format, ...) {
  va_list values;
  va_start(values, format);
  cluster->report = blame(culprit, format_text(format, values));
  va_end(values);
  stop(Outcome::fault);
}

void at(int place) { self->place = place; }

std::string shared_name(int offset) { return name_offset(offset, " (byte %d)", 1); }
std::string mbarrier_name(int offset) { return name_offset(offset, "[%d]", sizeof(uint64_t)); }

// One line for each run of threads that share a role and a state.
std::string describe_threads() {
  std::string lines;
  for (const Block& block : cluster->blocks) {
    for (size_t first = 0, end; first < block.threads.size(); first = end) {
      const std::string role = role_of(block.threads[first]), state = state_of(block.threads[first]);
      for (end = first + 1; end < block.threads.size(); ++end) {
        if (role_of(block.threads[end]) != role || state_of(block.threads[end]) != state) break;
      }
      const std::string threads =
          end == first + 1 ? text("thread %zu", first) : text("threads %zu-%zu", first, end - 1);
      lines += "\n  " + role + ", " + threads + ": " + state;
    }
  }
  return lines;
}

}  // namespace ts::host
