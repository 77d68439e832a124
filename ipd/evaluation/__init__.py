"""Benchmarks, metrics, baselines and the statistics that compare methods."""
