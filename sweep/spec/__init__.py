"""The spec: search spaces, stage configs, and the identity that names a sweep."""
