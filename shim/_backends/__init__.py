"""What follows an export: turbine and IREE, ONNX, AOTInductor."""
