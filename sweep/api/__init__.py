"""The implementation of `sweep.search`, which runs the sweep in a separate driver process."""
