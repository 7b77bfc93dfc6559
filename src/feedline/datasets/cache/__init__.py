"""`cache()`: samples that are computed once, and kept in memory or in a file."""

import time

IMPORTED_AT = time.time()
"""When this process began to use datasets. An older file was built by another process."""
