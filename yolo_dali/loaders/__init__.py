"""The iterators that users hold. YOLOv5's quirks live only here."""
