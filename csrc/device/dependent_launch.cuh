// Programmatic dependent launch, from sm_90 on: a kernel starts while the one before it in the
// stream is still running. Both do nothing in a kernel that was launched in the ordinary way.
#pragma once

namespace ts {

// Returns once the earlier kernel has ended and its writes are visible. The compiler may move a load
// through a `__restrict__` pointer ahead of this, so a kernel that calls it must have none.
TS_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next kernel may start once every block has called this or exited. It publishes nothing.
TS_DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

}  // namespace ts
