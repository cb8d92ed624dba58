"""The HTTP servers of `tailwise serve` and `tailwise review`."""
