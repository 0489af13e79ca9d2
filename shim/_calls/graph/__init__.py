"""Read the graphs of a program, and edit a copy of them."""
