"""Still images become pictures, on the JPEG engine or with OpenCV."""
