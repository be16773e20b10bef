"""The GPU, which the code calls a `Card`, with its memory and its kernels."""
