"""Collect, state and check the size contract: which sizes a program is right at."""
