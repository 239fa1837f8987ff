"""Builds, caches and launches kernels, on a GPU or on the emulator."""
