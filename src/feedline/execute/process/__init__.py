"""The machinery of worker processes: starting them, and moving data to and from them."""
