"""Whole detection jobs: the user's unmodified detect.py against `yolo-dali detect`, as child processes."""
