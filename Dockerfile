# A pinned build environment. It holds no Qualcomm file: mount the QAIRT SDK at /sdk.
#   docker build -t npupack .
#   docker run --rm -u "$(id -u)" -v "$QNN_SDK_ROOT:/sdk:ro" -v "$PWD:/data" npupack build qwen3-0.6b --chip v75
FROM python:3.11.9-slim-bookworm

# The SDK's libraries link to LLVM's C++ runtime.
RUN apt-get update \
    && apt-get install -y --no-install-recommends "libc++1=1:14.*" \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN export PIP_NO_CACHE_DIR=1 \
    && /src/scripts/cpu-torch pip \
    && pip install --constraint /src/constraints.txt "/src[sdk]" \
    && rm -rf /src

ENV QNN_SDK_ROOT=/sdk NPUPACK_CACHE=/data/.cache/npupack HF_HOME=/data/.cache/huggingface HOME=/tmp USER=npupack
WORKDIR /data
ENTRYPOINT ["npupack"]
