# One image for the head and for every worker. From the root of the clone:
#   docker build -f deploy/Dockerfile -t samplepool:0.1.0 .
FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim
# Every node needs the same Ray, and the manifests' rayVersion names it.
ARG RAY_VERSION=2.61.0
# Such as s3fs or gcsfs for a job's files, or your own plugins.
ARG EXTRA_PACKAGES=""
# For other devices than the CPU: cuda, tpu, vllm, or several with commas.
ARG EXTRAS=""

# KubeRay probes a RayService's workers with wget. Triton compiles its launchers with gcc.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget ${EXTRAS:+gcc libc6-dev} \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[parquet,ray${EXTRAS:+,$EXTRAS}]" \
    "ray==$RAY_VERSION" $EXTRA_PACKAGES

# Models and compiled kernels are cached in the home folder.
RUN useradd --create-home --uid 1000 samplepool
USER 1000
WORKDIR /home/samplepool
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the GPU's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["samplepool", "--help"]
