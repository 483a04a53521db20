# Numba keys its cache on the processor, and the image must run on others than the one that built it.
FROM python:3.14-slim AS cpu-amd64
# Without AVX2, the encoder is half as fast.
ENV NUMBA_CPU_NAME=x86-64-v3

FROM python:3.14-slim AS cpu-arm64
ENV NUMBA_CPU_NAME=generic

FROM cpu-${TARGETARCH} AS base
ENV NUMBA_CPU_FEATURES=""
ENV MOODWIRE_METRICS_HOST=0.0.0.0
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt "/src[registry]" && python /src/deploy/precompile.py
ENTRYPOINT ["moodwire"]

FROM base AS trainer
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt "/src[train]" && python /src/deploy/precompile.py
WORKDIR /tmp
ENV MPLCONFIGDIR=/tmp/matplotlib
USER 10001:10001
CMD ["train", "--help"]

FROM base AS second-opinion
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt "/src[teach]" && python /src/deploy/precompile.py
# The user has no home directory. XDG_CACHE_HOME is for the labels of `train --teacher`.
WORKDIR /tmp
ENV HF_HOME=/tmp/huggingface
ENV XDG_CACHE_HOME=/tmp/cache
ENV MPLCONFIGDIR=/tmp/matplotlib
USER 10001:10001
EXPOSE 9464
CMD ["worker"]

FROM base AS worker
USER 10001:10001
EXPOSE 9464
CMD ["worker"]
