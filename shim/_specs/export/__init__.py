"""The pipeline behind `torch.export.export`, its steps, and the fixes inside the tracer."""
