"""The ways to run an op. Each module says whether it can run a call, and runs it."""
