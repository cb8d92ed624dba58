"""The review page: its state, its HTTP routes and its static files."""
