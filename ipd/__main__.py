"""The entry point of `python -m ipd`, for a checkout that is not installed."""

from ipd.cli import main

main()
