"""Prediction with ONNX Runtime. Imports no torch."""
