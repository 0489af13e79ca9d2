"""The tools for an upgrade: what has changed in a program, and which patches a command needs."""
