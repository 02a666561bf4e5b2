# An autoscaling cluster on AWS, with spot workers. From the repository's root:
#   uv build --wheel
#   ray get-auth-token --generate
#   RAY_AUTH_MODE=token ray up deploy/ray-cluster.yaml
cluster_name: rollmill
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs the driver and no trials
    node_config:
      InstanceType: m6i.xlarge
  worker:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/dist: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - pip install uv && uv venv --allow-existing --python 3.11 ~/venv
  # Ray is pinned, since a node that starts next week must match today's head.
  - uv pip install --python ~/venv --reinstall-package rollmill "$(ls ~/dist/rollmill-*.whl)[cluster]" ray==2.61.0 boto3
  - >-
    grep -q RAY_AUTH_MODE ~/.bashrc ||
    echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --metrics-export-port=8080 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379"
