"""`compile_iree`: compile for CPUs, check the result, and call it like the model."""
