"""What reaches ONNX and AOTInductor."""
