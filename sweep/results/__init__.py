"""Plain data classes for trials, searches and sweeps, and their text formatting."""
