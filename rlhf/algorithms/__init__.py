"""Tensors in, tensors out. No model, file or process."""
