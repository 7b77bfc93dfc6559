"""`cache()`: samples that are computed once, and kept in memory or in a file."""

import time

IMPORTED_AT = time.time()
"""When this process imported Feedline. A file that is older was built by another."""
