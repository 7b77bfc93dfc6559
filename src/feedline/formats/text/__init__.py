"""Text, JSON and delimited files."""
