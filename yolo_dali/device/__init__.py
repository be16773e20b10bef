"""The card, its memory and its kernels."""
