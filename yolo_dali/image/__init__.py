"""Still images become pictures, on the card or with OpenCV."""
