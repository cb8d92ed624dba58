"""Metrics, intervals, calibration, decision rules and novelty, in NumPy."""
