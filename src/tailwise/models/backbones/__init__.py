"""Frozen pretrained feature extractors. To add one, implement `Backbone` in a module and list it in `registry`."""
