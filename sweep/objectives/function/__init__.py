"""Running a Python function as an objective, in a separate process for each trial."""
