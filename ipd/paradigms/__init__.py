"""Paradigms: random generators of albedo and shading tiles, which serve as training data.

Generators return uint8 tiles of shape (N, C, H, W) with sRGB primaries. A tile holds
255 · linear ** (1 / GAMMA), which these modules call "encoded" (see `ipd.images.GAMMA`).
"""
