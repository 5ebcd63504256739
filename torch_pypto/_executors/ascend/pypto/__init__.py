"""The PyPTO package: its interpreter and cost model, each in a child process."""
