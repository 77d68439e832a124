"""Adapters that run trials, shard generation and tasks on Ray."""
