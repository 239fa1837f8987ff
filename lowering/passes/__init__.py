"""The passes. Each takes a program and returns a new one."""
