"""Files become an ordered run of pictures, each from the fastest decoder that is exact."""
