"""Files that run a trained model without eqtrain: `jax.export`, ONNX and PyTorch layouts."""
