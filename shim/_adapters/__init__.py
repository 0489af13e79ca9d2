"""What reaches ONNX, AOTInductor and turbine's `arg_device`."""
