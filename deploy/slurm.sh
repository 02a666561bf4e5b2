#!/bin/bash
# One sweep on a Slurm allocation. With rollmill's environment active and model keys exported:
#   sbatch --nodes=4 deploy/slurm.sh sweep.yaml --out runs/sweep
# The arguments are those of `rollmill run`. A requeued or resubmitted job resumes the run.
#SBATCH --job-name=rollmill
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@60
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/rollmill-$SLURM_JOB_ID}
port=$((20000 + SLURM_JOB_ID % 10000))
address=$SLURMD_NODENAME:$port

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

# Without this file in its home, a Ray head asks the clouds' metadata addresses who hosts it.
mkdir -p "$RAY_TMPDIR/home"
echo "max_workers: 0" > "$RAY_TMPDIR/home/ray_bootstrap_config.yaml"
export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
HOME=$RAY_TMPDIR/home \
    ray start --block --head --port="$port" --include-dashboard=false --num-cpus="$SLURM_CPUS_ON_NODE" >&2 &
steps+=($!)

# The driver needs the head's own node, which registers some time after its port opens.
until ray status --address="$address" 2>/dev/null | grep -q CPU; do
    kill -0 "${steps[0]}"
    sleep 2
done

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    # --no-kill: the run goes on when a node fails.
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpu-bind=none --no-kill \
        ray start --block --address="$address" >&2 &
    steps+=($!)
fi

rollmill run "$@" --address "$address" &
driver=$!
# Shortly before the time limit, the driver saves its work and exits with 3.
trap 'kill "$driver"; wait "$driver"; exit' TERM
wait "$driver"
