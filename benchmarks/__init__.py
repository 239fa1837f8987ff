"""Measures TileScale beside its peers. Run `python -m benchmarks`."""
