"""The `yolo-dali` command."""
