"""Trainers. To add one, implement `Trainer` in a module and list it in `registry`."""
