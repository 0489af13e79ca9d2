"""Bind a call, build its tree, and match other containers against it."""
