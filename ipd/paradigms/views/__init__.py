"""Relightable views: whole scenes whose geometry and light are path-traced and stored once.

A stored view has no materials. For each batch, `ipd.training.views` draws materials and a mixture
of the view's lights on the training device. Lengths are in metres, and the z axis points up.
"""
