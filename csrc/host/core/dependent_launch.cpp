// Kernels run one at a time here. So a dependent launch is checked for what would be a race with the
// kernel before it, which counts as running until each thread has waited for it.
#include "../dependent_launch.h"

#include <algorithm>

#include "machine.h"

namespace ts::host {
namespace {

bool is_early(const Thread& thread) { return cluster->launch->dependent && !thread.waited_for_previous; }

}  // namespace

void require_previous_kernel_done(const char* action) {
  if (is_early(*self)) fault(*self, "%s before wait_for_previous_kernel.", action);
}

// The next kernel waits for this one alone, and relies on it to have outlasted those before.
void check_waited_at_exit(const Block& block) {
  if (std::all_of(block.threads.begin(), block.threads.end(), is_early))
    fault(*self, "the block exits, and none of its threads has called wait_for_previous_kernel.");
}

}  // namespace ts::host

void ts::wait_for_previous_kernel() { host::self->waited_for_previous = true; }
void ts::allow_next_kernel() { host::require_previous_kernel_done("allows the next kernel to start"); }
