"""Stacks: aligned photos of one scene under different lights, taken with a fixed camera."""
