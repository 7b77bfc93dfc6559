"""What all formats share: detection, options, readers, tables, and their sources of rows."""
