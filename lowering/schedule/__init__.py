"""Warp-specialization schedules as plain data. Nothing here imports TVM."""
