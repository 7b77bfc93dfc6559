"""`cache()`: samples that are computed once, and kept in memory or in a file."""

from feedline.datasets.cache.node import Cached as Cached
from feedline.datasets.cache.node import skipped_by_caches as skipped_by_caches
