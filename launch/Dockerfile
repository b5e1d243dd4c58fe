# From the root of a clone:
#   docker build -f launch/Dockerfile --build-arg ACCELERATOR=cuda -t IMAGE .
# JAX's wheels bring CUDA's libraries or libtpu, and the node brings the driver.
FROM python:3.11-slim

# cuda or tpu
ARG ACCELERATOR=cuda

# NCCL opens these at run time for InfiniBand and RoCE. Without them it falls back to sockets.
RUN if [ "$ACCELERATOR" = cuda ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
        && rm -rf /var/lib/apt/lists/*; \
    fi

COPY pyproject.toml README.md requirements.lock /source/
COPY configs /source/configs
COPY launch /source/launch
COPY llm /source/llm
RUN pip install --no-cache-dir --constraint /source/requirements.lock "/source[${ACCELERATOR},gcs,s3]"

# GKE mounts the node's driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PYTHONUNBUFFERED=1
WORKDIR /workspace
ENTRYPOINT ["llm"]
