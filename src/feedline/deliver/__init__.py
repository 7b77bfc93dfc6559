"""Hands batches to a framework and a device. Each framework has one file."""
