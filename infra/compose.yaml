# (umask 077; infra/secrets.sh > infra/.env) && docker compose -f infra/compose.yaml up --detach
name: ipd-sweep

x-sweep: &sweep
  image: ipd-sweep
  restart: unless-stopped
  init: true
  env_file: .env  # with ${...} substitution, the AWS keys in your shell would take precedence

x-environment: &environment
  SWEEP_STORE: s3://sweep
  SWEEP_STUDY_DB: postgresql://sweep:${POSTGRES_PASSWORD:?run infra/secrets.sh}@postgres/sweep
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${SWEEP_RAY_TOKEN:?}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment: {POSTGRES_USER: sweep, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?}"}
    volumes: [postgres:/var/lib/postgresql]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway listens on a non-loopback interface, because the filer has no authentication.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
      -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 -s3.iam=false
    env_file: .env
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]

  mlflow:
    <<: *sweep
    # Only this service builds the image. Concurrent builds of one tag can fail.
    build: {context: .., dockerfile: infra/Dockerfile}
    command: python -m infra.tracking_server 0.0.0.0 5000
    environment:
      <<: *environment
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*
    depends_on: [postgres, s3]
    ports: ["127.0.0.1:${SWEEP_MLFLOW_PORT:-5000}:5000"]
    healthcheck:
      test: wget --quiet --output-document=- http://127.0.0.1:5000/health
      interval: 5s
      start_period: 2m

  head:
    <<: *sweep
    pull_policy: never
    command: ray start --head --block --port=6379 --dashboard-host=0.0.0.0
    environment: *environment
    depends_on: {mlflow: {condition: service_healthy}}
    ports: ["127.0.0.1:8265:8265"]
    shm_size: 2g

  gpu-worker:
    <<: *sweep
    profiles: [gpu]
    pull_policy: never
    command: ray start --block --address=head:6379
    environment: *environment
    depends_on: [head]
    shm_size: 2g
    volumes: [cache:/home/sweep/.local/share/ipd-sweep/cache]  # persists compiled code
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}

volumes: {postgres: {}, s3: {}, cache: {}}
