#!/bin/sh
# Print new random secrets as NAME=VALUE lines, for Compose's .env file or a Kubernetes secret.
set -eu
for name in POSTGRES_PASSWORD AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY MLFLOW_TRACKING_PASSWORD \
  SWEEP_RAY_TOKEN WEED_JWT_FILER_SIGNING_KEY; do
  echo "$name=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
done
