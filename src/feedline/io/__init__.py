"""Bytes from anywhere: listing, ranges, codecs, retries, the page cache and the index store."""
