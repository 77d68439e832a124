"""Callbacks with which training libraries report to a trial, and resume from its checkpoint."""
