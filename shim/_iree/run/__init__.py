"""Compile a module, find its weights, and call it."""
