# From the repository's root: docker build -f docker/Dockerfile --target server (or worker, worker-torch, serving) .

FROM python:3.12-slim-bookworm AS build
RUN pip install --no-cache-dir uv
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PROJECT_ENVIRONMENT=/opt/warptune UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock README.md ./
RUN uv sync --frozen --no-dev --no-install-project
COPY schemas schemas
COPY runtime runtime
COPY tuner tuner
COPY service service
COPY client client
RUN uv sync --frozen --no-dev --no-editable

FROM python:3.12-slim-bookworm AS runtime
# The server links kernels too: those that are predicted or imported.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/warptune warptune
COPY --from=build /opt/warptune /opt/warptune
ENV PATH=/opt/warptune/bin:$PATH WARPTUNE_HOME=/var/lib/warptune
USER 10001
WORKDIR /var/lib/warptune
VOLUME /var/lib/warptune
ENTRYPOINT ["tini", "--", "warptune"]

FROM runtime AS server
ENV WARPTUNE_HOST=0.0.0.0 WARPTUNE_CLUSTER_PORT=8786
EXPOSE 8000 8786
HEALTHCHECK --interval=10s --start-period=30s CMD ["python", "-m", "warptune_service.health", "server"]
CMD ["serve", "--no-worker"]

FROM runtime AS worker
# The NVIDIA Container Toolkit mounts the host's driver; the image holds no CUDA toolkit.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility WARPTUNE_HEARTBEAT_FILE=/tmp/warptune-heartbeat
HEALTHCHECK --interval=10s --start-period=60s CMD ["python", "-m", "warptune_service.health", "worker"]
CMD ["worker"]

# With PyTorch, a worker also times cuBLASLt and cuDNN, so its records have a vendor time.
FROM worker AS worker-torch
USER root
COPY pyproject.toml uv.lock /source/
RUN pip install --no-cache-dir uv \
    && UV_PROJECT_ENVIRONMENT=/opt/warptune uv sync --project /source --frozen --no-dev --no-install-project \
        --inexact --extra torch --no-cache --compile-bytecode \
    && python -c "import torch; assert torch.version.cuda"
USER 10001

FROM python:3.12-slim-bookworm AS build-serving
# Empty for the runtime alone; torch or transformers adds those.
ARG EXTRAS=
COPY schemas /source/schemas
COPY runtime /source/runtime
RUN python -m venv /opt/warptune && /opt/warptune/bin/pip install --no-cache-dir "/source/runtime${EXTRAS:+[$EXTRAS]}"

# A base for a program that runs packs. It has no tuner.
FROM python:3.12-slim-bookworm AS serving
ARG EXTRAS=
# torch.compile, and so our backend, needs a compiler.
RUN if [ -n "$EXTRAS" ]; then \
        apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi
RUN useradd --uid 10001 --create-home warptune
COPY --from=build-serving /opt/warptune /opt/warptune
ENV PATH=/opt/warptune/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /home/warptune
RUN python -c "from warptune_runtime import load"
CMD ["python"]
