"""Renders messages with a model's own chat template, and decodes what the model samples."""
