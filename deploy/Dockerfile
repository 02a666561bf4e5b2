# From the repository's root:  docker build -f deploy/Dockerfile -t rollmill:0.1.0 .
FROM python:3.11-slim-bookworm

# KubeRay's health probes use wget, and git says which files must not go to workers.
# Suites with a Sandbox need bubblewrap, and a container that may make namespaces: see docs/sandbox.md.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap git wget && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cluster,automationbench,mcp,thinkingbox
COPY pyproject.toml README.md /src/
COPY environments /src/environments
COPY tasks /src/tasks
COPY workers /src/workers
COPY orchestrator /src/orchestrator
RUN pip install --no-cache-dir "/src[${EXTRAS}]"

RUN useradd --create-home --uid 1000 rollmill
USER 1000
WORKDIR /home/rollmill
# Without this file, a Ray head asks the clouds' metadata addresses who hosts it.
RUN mkdir runs data && echo "max_workers: 0" > ray_bootstrap_config.yaml
# Ray would run workers at a low priority, which upsets the pacing of their calls.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 ROLLMILL_DATA=/home/rollmill/data

CMD ["rollmill", "--help"]
