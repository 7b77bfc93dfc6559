"""The former place of `cache/original.py`."""

from feedline.datasets.cache.original import DatasetOriginal as DatasetOriginal
from feedline.datasets.cache.original import cached as cached
