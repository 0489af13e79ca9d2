"""The argument tree of a call, and all that is read against it. Knows nothing of patching."""
