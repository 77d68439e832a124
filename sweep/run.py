"""The entry point `python -m sweep.run`, which is equivalent to `sweep run`."""

import sys

from sweep.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
