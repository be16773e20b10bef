"""Measures yolo_dali against its peers. Run it from a clone with `python -m benchmarks`."""
