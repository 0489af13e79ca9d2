"""Save a program with its record, and load it on this release or a later one."""
