"""Checks of the driver, the nodes and the servers, for `sweep doctor` and before each sweep."""
