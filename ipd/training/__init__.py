"""Training a decomposer on paradigm tiles, with a patch discriminator for real tiles."""
