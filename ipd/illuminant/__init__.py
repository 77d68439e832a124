"""Illuminant estimation with the Bayesian colour constancy model of Brainard et al. (2006).

Unless a docstring says otherwise, a chromaticity (`uv`, `lights`, `achromatic_settings`) is CIE
1976 u′v′ on the last axis, and an image is linear and non-negative with shape (H, W, 3). A "table"
holds log-likelihoods at the nodes of a `ChromaticityGrid`. "The paper" is Brainard et al. (2006).
"""
