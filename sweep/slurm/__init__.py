"""Running a sweep as a Slurm job that requeues itself until the sweep finishes."""
