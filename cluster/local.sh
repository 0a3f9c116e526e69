#!/usr/bin/env bash
# Starts a Ray head on this machine to try `ray job submit` against. It asks for a token, listens on loopback alone and
# contacts no other host. Ctrl-C ends it. Arguments go to `ray start`, such as --num-cpus=4.
set -euo pipefail

PATH=$PATH:$(cd "$(dirname "$0")/.." && pwd)/.venv/bin
command -v cfx >/dev/null || { echo "cfx is not installed here. Run 'make demo' or 'pip install .' first." >&2; exit 2; }
port=${DASHBOARD_PORT:-8265}
loopback=$([ "$(uname)" = Linux ] && echo lo || echo lo0)
scratch=$(mktemp -d /tmp/cfx.XXXXXX) # short, since Ray's sockets live below it

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled ORT_DISABLE_TELEMETRY=1
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=$loopback NCCL_SOCKET_IFNAME=$loopback
export RAY_TMPDIR=$scratch RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
unset RAY_ADDRESS

# Without this file in its HOME, a Ray head asks three cloud metadata addresses where it runs. Jobs inherit that HOME.
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export AWS_CONFIG_FILE=${AWS_CONFIG_FILE:-$HOME/.aws/config}
export AWS_SHARED_CREDENTIALS_FILE=${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}
printf 'export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=%q RAY_API_SERVER_ADDRESS=http://127.0.0.1:%q\n' \
  "$RAY_AUTH_TOKEN" "$port" >"$scratch/env"

PYTHONUNBUFFERED=1 HOME=$scratch ray start --head --block --port=0 --dashboard-host=127.0.0.1 --dashboard-port="$port" "$@" \
  >"$scratch/log" 2>&1 &
head=$!
trap 'kill $head 2>/dev/null || true; wait $head || true; rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

until grep -qs "Ray runtime started" "$scratch/log"; do
  kill -0 $head 2>/dev/null || { cat "$scratch/log" >&2; exit 1; }
  sleep 0.2
done
cat <<END
Ray is ready. In another terminal:
  source $scratch/env
  ray job submit -- cfx demo --out $PWD/cfx-demo
END
wait $head
