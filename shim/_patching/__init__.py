"""Apply, undo, gate and report a table of patches. Knows nothing of export."""
