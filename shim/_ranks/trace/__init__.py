"""Export the program of one rank of a sharded model, and link the programs of all ranks."""
