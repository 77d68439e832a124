"""Deployment of a sweep's servers: a local stack, Docker Compose and KubeRay."""
