"""The durable record of each sweep: its header and trials, stored in an Optuna database."""
