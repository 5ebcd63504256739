"""A layer's decode step, priced from a model's shape alone."""
