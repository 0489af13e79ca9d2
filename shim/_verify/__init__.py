"""`verify`, and the comparisons that the other tools share with it. Imported on first use."""
