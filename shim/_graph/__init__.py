"""Edit a copy of a program."""
