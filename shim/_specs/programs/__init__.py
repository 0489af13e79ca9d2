"""The inputs of an exported program, and the symbols and ranges of their sizes."""
