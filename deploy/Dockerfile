# Build the CPU or the CUDA image from the repository's root:
#   docker build -f deploy/Dockerfile -t muntin:0.1.0 .
#   docker build -f deploy/Dockerfile -t muntin:0.1.0-cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim AS base
# KubeRay's own probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /opt/muntin/

FROM base AS cpu
# torch's usual build brings several GB of CUDA libraries. Give the address of PyTorch's CPU index to leave them out.
ARG TORCH_CPU_INDEX=
RUN pip install --constraint /opt/muntin/constraints.txt ${TORCH_CPU_INDEX:+--no-deps --index-url "$TORCH_CPU_INDEX"} torch

FROM base AS cuda
# Triton builds its launchers with a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /opt/muntin/constraints.txt torch
# The node supplies the driver. `compute` brings libcuda, and `utility` brings NVML, through which Muntin finds its GPUs.
# This torch is built for CUDA 13, which needs driver 580 or later. On an older one, Muntin says so and leaves them unused.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
RUN --mount=target=/source,readwrite pip install --constraint /opt/muntin/constraints.txt /source
# Without ray_bootstrap_config.yaml in the home folder, Ray's head queries the cloud metadata addresses.
RUN useradd --uid 1000 --create-home muntin \
    && echo '{}' >/home/muntin/ray_bootstrap_config.yaml \
    && install --directory --owner muntin --group muntin /cache
ENV HOME=/home/muntin XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0
USER 1000:1000
WORKDIR /home/muntin
EXPOSE 8000
CMD ["muntin", "--help"]
