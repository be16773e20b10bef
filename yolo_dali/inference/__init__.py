"""Calls a model as a CUDA graph and suppresses its boxes in batches, with the bits of the plain calls."""
