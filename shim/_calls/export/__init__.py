"""What this layer adds to an export, and to `run_decompositions`."""
