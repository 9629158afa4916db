# One backend, on the CPU. Build from the repository's root.
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/evenstream
WORKDIR /source
COPY constraints.txt ./
# Not the building machine's own instruction set, but a baseline: AVX2 on x86-64. See docs/deployment.md.
ARG LLAMA_CMAKE_ARGS="-DGGML_NATIVE=OFF"
RUN CMAKE_ARGS="-DMTMD_VIDEO=OFF $LLAMA_CMAKE_ARGS" CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
    /opt/evenstream/bin/pip install --constraint constraints.txt llama-cpp-python
COPY . .
RUN /opt/evenstream/bin/pip install --constraint constraints.txt .
# The image has no compiler, so the kernels are built here, for every instruction set.
RUN /opt/evenstream/bin/python -m evenstream_backend.llama.kernels

FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 libstdc++6 && rm -rf /var/lib/apt/lists/*
# A new volume takes this folder's owner, which lets the user write to it.
RUN useradd --uid 10001 --create-home evenstream && install --directory --owner evenstream /models
COPY --from=build /opt/evenstream /opt/evenstream
ENV PATH=/opt/evenstream/bin:$PATH
ENV EVENSTREAM_HOST=0.0.0.0
ENV EVENSTREAM_CACHE_DIR=/models/evenstream
ENV HF_HOME=/models/huggingface
USER 10001
EXPOSE 50051
ENTRYPOINT ["evenstream"]
CMD ["backend"]
