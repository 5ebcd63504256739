"""The widths in which the PyPTO kernels choose positions. Importable without PyPTO."""

# Positions that the indexer scores and merges into its choice in one turn.
INDEX_CHUNK = 2048
# Chosen positions that attention takes in one turn.
SELECTED_CHUNK = 1024
# A merge sorts the choice and a chunk within one vector core's memory.
MOST_SELECTED = 2048


def selection_width(top_k: int) -> int:
    """The columns that hold a token's choice: whole sorting blocks, or whole turns."""
    step = 32 if top_k <= SELECTED_CHUNK else SELECTED_CHUNK
    return top_k + -top_k % step
