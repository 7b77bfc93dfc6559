"""Builds and runs a loader: its position, the step, statistics and skipping."""
