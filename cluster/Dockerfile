# From the repository's root:  docker build -f cluster/Dockerfile -t YOUR_REGISTRY/cfx-dist:0.3.0 .
# CUDA 13 comes with the Python packages, so a GPU node needs only NVIDIA's driver and container toolkit.
FROM rayproject/ray:2.61.0-py314

# torch.compile builds its kernels with a C++ compiler.
RUN sudo apt-get update && sudo apt-get install -y --no-install-recommends g++ && sudo rm -rf /var/lib/apt/lists/*

COPY --chown=ray pyproject.toml README.md LICENSE /tmp/cfx/
COPY --chown=ray cfx_dist /tmp/cfx/cfx_dist
COPY --chown=ray tune_spaces /tmp/cfx/tune_spaces
# The VM launcher's head starts nodes with boto3.
RUN pip install --no-cache-dir /tmp/cfx boto3 && rm -rf /tmp/cfx

# Without this file, a Ray head asks three cloud metadata addresses where it runs.
RUN echo '{}' > ~/ray_bootstrap_config.yaml
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    ORT_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
