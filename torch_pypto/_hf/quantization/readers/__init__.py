"""A module for each checkpoint format, which turns files into the modules' tensors."""
