"""Bind a call, build its tree, match other containers against it, and word refusals."""
