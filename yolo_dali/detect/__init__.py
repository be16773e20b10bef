"""The model's side: replaying it, and writing what detect.py writes. The loaders know nothing of it."""
