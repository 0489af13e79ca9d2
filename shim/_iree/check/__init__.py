"""Compare compiled code with its program, and find the operator that is wrong."""
