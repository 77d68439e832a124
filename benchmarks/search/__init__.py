"""The compute that searches need on recorded, generated and real learning curves."""
