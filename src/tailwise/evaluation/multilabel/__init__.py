"""Calibration, thresholds and metrics of labels that are each a binary problem."""
