"""`explain` and `infer_shapes`. They are imported on first use."""
