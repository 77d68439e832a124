"""Objectives that run the user's own function or command."""
