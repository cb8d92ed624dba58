"""Detection of images that show the same source: copies, augmented copies, repeated shots and video frames."""
