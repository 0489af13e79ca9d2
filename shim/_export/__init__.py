"""The pipeline behind `torch.export.export`, its steps, and the mends inside the tracer."""
