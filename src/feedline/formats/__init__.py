"""Users' files as indexable data: one module for each format, and the parts that they share."""
