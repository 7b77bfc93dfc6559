"""Parquet and Arrow files, the folders that hold them, and tables in memory."""
