"""`Detector`, and the command that writes what detect.py writes."""
