"""The jobs of `yolo-dali detect`, on files and on cameras."""
