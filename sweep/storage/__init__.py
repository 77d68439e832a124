"""The object store (a directory or S3), with datasets, shards, locks and retries."""
