"""Reading a graph, and adding to it."""
