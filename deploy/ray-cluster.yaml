# Ray's cluster launcher, for machines that you reach by SSH. Each needs rsync and Python 3.11 or
# later with venv, the same version on all. Fill in the addresses and the login, then from the root
# of the clone:
#   ray up deploy/ray-cluster.yaml
cluster_name: samplepool
auth_mode: token # `ray up` copies your token to every node.

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519 # The head gets a copy, to start the workers with.

file_mounts:
  ~/samplepool: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/samplepool-venv
  - cd ~/samplepool && ~/samplepool-venv/bin/pip install '.[parquet,ray]' ray==2.61.0
  # The launcher reads ~/.bashrc before each command, and expects `ray` on the path.
  - grep -q samplepool-venv ~/.bashrc || echo 'PATH=~/samplepool-venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # With no CPUs the head gets no shards, and is left to the pool's own process.
  - >-
    ulimit -n 65536; ray start --head --port=6379 --num-cpus=0 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
