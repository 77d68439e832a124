"""Configuration: validated settings classes, nested dictionaries, YAML and `--set` overrides."""
