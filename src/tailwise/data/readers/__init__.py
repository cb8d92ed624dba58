"""Readers, one module per source format. `registry` lists them, and `base` defines their interface."""
