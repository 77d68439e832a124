"""Execution of trials and tasks. Only `ray_backend` imports Ray."""
