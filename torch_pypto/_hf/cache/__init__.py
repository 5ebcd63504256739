"""PagedCache, and the pages behind it."""

from .paged import PagedCache

__all__ = ["PagedCache"]
