"""MLflow integration: a mirror of the study, and the model registry."""
