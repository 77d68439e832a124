"""The `auto` sampler: a Gaussian process that predicts final scores from params and reports."""
