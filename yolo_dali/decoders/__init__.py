"""NVDEC, the JPEG kernels, FFmpeg and OpenCV, with the probes that show where each is exact."""
