"""The models of custom stages: their download, registration and comparison."""
