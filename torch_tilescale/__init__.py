"""TileScale: a tile compiler and torch.compile backend for Hopper GPUs."""
