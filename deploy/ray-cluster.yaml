# An autoscaling cluster on AWS, with spot workers. Set `ImageId` to the id that this prints, which differs by region:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
# Then, from the repository's root:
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
      ImageId: &image ami-YOUR-UBUNTU-24-04  # Ray's default, Ubuntu 18.04, is too old for pyarrow's wheels
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}]
  worker:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/dist: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  # A new machine runs apt itself at first.
  - cloud-init status --wait; sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-venv
  - test -d ~/venv || python3 -m venv ~/venv
  # Ray is pinned, since a node that starts next week must match today's head.
  - ~/venv/bin/pip install "$(ls ~/dist/rollmill-*.whl)[cluster]" ray==2.61.0 boto3
  - ~/venv/bin/pip install --force-reinstall --no-deps ~/dist/rollmill-*.whl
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
