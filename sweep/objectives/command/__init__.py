"""Running a command as an objective, in a separate workspace for each trial."""
