"""Image files: finding them, decoding them, and bringing them to one size."""
