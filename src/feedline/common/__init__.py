"""Argument checks, array types and files of arrays. Every other folder may use them."""
