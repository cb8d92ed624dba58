"""Studies: tuned, paired comparisons of methods and values of α."""
