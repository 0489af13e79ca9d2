"""Read the whole model's checkpoint as transformers does, one tensor at a time."""
