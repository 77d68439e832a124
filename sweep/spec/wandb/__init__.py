"""Conversion of a Weights & Biases sweep file to a spec."""
