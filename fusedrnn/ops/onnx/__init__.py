"""What each op becomes while `torch.onnx.export` traces it."""
