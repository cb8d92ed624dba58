"""Validated option dataclasses and the method table."""
