"""Timelines of cores and schedulers, as a Perfetto trace and as a picture."""
