"""Samplers, schedulers and budgets: the choice of which trial runs next."""
