"""The compiler: tile IR in, CUDA text and launch data out. It never imports torch."""
