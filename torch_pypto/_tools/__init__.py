"""The commands, and what shows or checks a run."""
