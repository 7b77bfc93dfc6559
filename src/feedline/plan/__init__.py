"""Which rows each step holds. Pure arithmetic: no I/O and no threads."""
