"""Benchmarks against baselines. Each row verifies that both implementations give equal results."""
