"""Video files and packets become runs of pictures, on NVDEC or with OpenCV."""
