"""The decomposer's stages: training, the search over inference settings, and promotion."""
