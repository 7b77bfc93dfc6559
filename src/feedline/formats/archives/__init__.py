"""Tar shards and zip archives."""
