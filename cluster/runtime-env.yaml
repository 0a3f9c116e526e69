# For a cluster that runs Ray 2.61 and Python 3.14, but not cluster/Dockerfile's image. Each node installs
# this checkout and its dependencies, several GB, before its first task. From the repository's root:
#   ray job submit --runtime-env cluster/runtime-env.yaml -- cfx train joint data=s3://… classifier=s3://… out=s3://…
working_dir: .
excludes: [/.git, /benchmarks, /docs, /tests]
pip:
  packages:
    - cfx-dist @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  setup_timeout_seconds: 1800
env_vars:
  ORT_DISABLE_TELEMETRY: "1"
  # AWS_ENDPOINT_URL: https://s3.example.org   # for S3 other than Amazon's. Keys belong on the nodes: Ray shows this file.
