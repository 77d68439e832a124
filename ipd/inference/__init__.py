"""Inference: decomposing a photo of any size with a trained model."""
