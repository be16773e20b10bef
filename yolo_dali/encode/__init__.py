"""Writes H.264 and HEVC video on all cores."""
