"""Other trainers. Each module imports its trainer only when one of its names is used."""
