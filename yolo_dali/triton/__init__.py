"""A model for the Python backend of a Triton server: a file in, frames or boxes out."""
