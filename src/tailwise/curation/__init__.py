"""Improving a data set: label errors, suggestions of images to label, and corrections."""
