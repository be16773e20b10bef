"""Demuxing, numbering, cutting and clocks. No decoder is known here."""
