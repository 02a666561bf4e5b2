# A head and two worker nodes on one Docker host. See docs/cluster.md.
name: rollmill

x-node: &node
  image: rollmill:0.1.0
  init: true
  restart: unless-stopped
  shm_size: 2gb
  # For suites with a Sandbox:
  # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
  ulimits:
    nofile: 65536
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?export RAY_AUTH_TOKEN, for instance from openssl rand -hex 32}

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - ray
      - start
      - --block
      - --head
      - --port=6379
      - --num-cpus=0
      - --object-store-memory=1500000000
      - --dashboard-host=0.0.0.0
      - --metrics-export-port=8080
    # Only the head needs model keys: NAME=value lines, in a file that you do not commit.
    env_file:
      - path: keys.env
        required: false
    ports:
      - 127.0.0.1:8265:8265
      - 127.0.0.1:8080:8080
    volumes:
      - runs:/home/rollmill/runs
      - data:/home/rollmill/data
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 15s
      timeout: 15s
      start_period: 60s

  worker:
    <<: *node
    pull_policy: never
    command: [ray, start, --block, --address=head:6379, --num-cpus=2, --object-store-memory=1500000000]
    depends_on:
      head:
        condition: service_healthy
    deploy:
      replicas: 2

volumes:
  runs:
  data:
