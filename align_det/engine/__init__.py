"""The training loop, its hooks, CUDA graphs, compilation and distributed launch."""
