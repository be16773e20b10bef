"""Demuxes, numbers, times and cuts videos. Nothing here knows of a decoder."""
