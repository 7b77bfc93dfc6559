"""Other libraries' loaders under their own names, as thin adapters over Feedline."""
