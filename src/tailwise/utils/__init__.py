"""Errors, input limits, atomic writes, logging and progress."""
