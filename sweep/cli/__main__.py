"""Runs the `sweep` command as `python -m sweep.cli`."""

from sweep.cli import main

if __name__ == "__main__":
    main()
