"""`verify`: run a program beside its model, and compare. It is imported on first use."""
