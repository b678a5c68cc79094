"""Image decoding, and normalization of digits to 28×28 pixels."""
