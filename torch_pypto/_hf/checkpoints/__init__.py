"""Reading and writing W8A8 checkpoints, in formats that others define."""
