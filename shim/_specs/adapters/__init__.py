"""What reaches the ONNX exporter, turbine's `arg_device` and the bindings of MLIR."""
