"""Deletion of sweeps and garbage collection of the store."""
