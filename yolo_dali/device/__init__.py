"""The card, its memory and its kernels, and the compiled core."""
