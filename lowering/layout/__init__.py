"""Where each element of a tile lives: in which thread's register, or at which shared address."""
