"""Image decoders, one module per format."""
