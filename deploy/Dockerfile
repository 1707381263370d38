# From the repository's root: docker build --file deploy/Dockerfile --tag runyard:0.2.0 .
FROM python:3.11-slim-bookworm AS build
# The root is read-only when it runs, so Python cannot cache bytecode then.
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY services/runyard services/runyard
COPY gen gen
RUN python -m venv /opt/installer \
 && /opt/installer/bin/pip install --no-cache-dir --constraint constraints.txt uv \
 && python -m venv --without-pip /opt/runyard \
 && /opt/installer/bin/uv pip install --python /opt/runyard/bin/python --constraint constraints.txt .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/runyard /opt/runyard
# llama.cpp, which runs local models, links to libgomp.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --no-log-init --home-dir /data --create-home runyard
ENV PATH=/opt/runyard/bin:$PATH HOME=/data RUNYARD_DATA_DIR=/data
USER 10001
WORKDIR /data
VOLUME ["/data", "/tmp"]
EXPOSE 50051 8080
CMD ["runyard", "serve"]
