# Build from the repository's root: docker build -f infra/Dockerfile -t ipd-sweep .
FROM python:3.14-slim-bookworm

# g++ is for torch.compile, LLVM for Mitsuba, and wget for KubeRay's probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libllvm19 wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source[render,stack]" \
    && rm -rf /tmp/source

RUN useradd --create-home --uid 1000 sweep
USER sweep
WORKDIR /home/sweep
# A volume that is mounted here inherits this directory's owner.
RUN mkdir --parents .local/share/ipd-sweep/cache

# GKE mounts the NVIDIA driver here, and the image must add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

# Ray queries cloud metadata endpoints unless this file exists. The variables disable the other
# outbound requests of Ray and MLflow.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    RAY_GRAFANA_HOST=DISABLED \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
