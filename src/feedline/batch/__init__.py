"""Structures, collation, padding and splitting."""
