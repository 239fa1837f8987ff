// Switching between stacks. swapcontext makes a system call each time, so x86-64 has its own.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(TS_USE_UCONTEXT)

extern "C" void ts_switch_stack(void** save, void* resume);

// Pushes the registers that a callee must preserve, and pops those of the other stack.
asm(R"(
  .pushsection .text
  .globl ts_switch_stack
  .hidden ts_switch_stack
  .type ts_switch_stack, @function
ts_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

namespace ts::host {

class Fiber {
 public:
  // `entry` must never return.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;  // A function starts with a return address on the stack.
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer_ = top - 8;
  }
  void switch_to(Fiber& other) { ts_switch_stack(&stack_pointer_, other.stack_pointer_); }

 private:
  void* stack_pointer_ = nullptr;
};

}  // namespace ts::host

#else

#include <ucontext.h>

namespace ts::host {

class Fiber {
 public:
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = bytes;
    context_.uc_link = nullptr;
    makecontext(&context_, entry, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_;
};

}  // namespace ts::host

#endif
