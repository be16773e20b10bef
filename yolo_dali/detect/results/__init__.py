"""The output folder of `yolo-dali detect`."""
