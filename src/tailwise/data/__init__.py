"""Sources, decoding, the audit, splits and the cache. Imports no torch."""
