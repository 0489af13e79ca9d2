"""The layer `specs`: `dynamic_shapes`, `arg_device`, and what else differs between releases."""
