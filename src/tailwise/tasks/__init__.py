"""What depends on the kind of target: its encoding, activation, metrics and decision rule."""
