# A CPU head and up to eight GPU workers on EC2. Replace every YOUR_…, then:
#   export RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
#   ray up cluster/vms.yaml
#   ray dashboard cluster/vms.yaml   # forwards http://127.0.0.1:8265 over SSH, for `ray job submit`
cluster_name: cfx
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false  # A stopped node would keep its copy of the shards.

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/cfx-dist:0.3.0
  container_name: cfx
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]  # The launcher only picks NVIDIA's runtime, which by itself shows no GPU.

# YOUR_AMI needs Docker, NVIDIA's container toolkit and a driver for CUDA 13.
# YOUR_PROFILE must reach the bucket. The head's must also be able to start instances and pass the workers' role.
head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}  # The head runs the driver and no worker.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: YOUR_AMI
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: YOUR_AMI
      IamInstanceProfile: {Name: YOUR_PROFILE}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, Encrypted: true}}

# The image holds everything. Without these lines, the launcher would run its own installation.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
