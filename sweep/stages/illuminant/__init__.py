"""The illuminant stage: searches for a prior, comparison with reference models, and promotion."""
