"""Instruction selection: tile operations become loops over `csrc` primitives."""
