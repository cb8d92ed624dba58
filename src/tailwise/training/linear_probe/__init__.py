"""The `frozen` mode: cached backbone features, a feature transform, and a cross-validated OLM head."""
