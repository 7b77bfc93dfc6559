"""Folders of images, recordings and films, and the files that their decoders open."""
