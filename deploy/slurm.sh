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

# A node's name need not be a host name.
host=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
address=$host:$((20000 + SLURM_JOB_ID % 10000))

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
RAY_TMPDIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/rollmill-XXXXXX")
export RAY_AUTH_TOKEN RAY_TMPDIR RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0

# Ray on this machine, until a TERM. Its folder goes at once, since after scancel a KILL may come before Ray has ended.
node() {
    set +e
    ray start --block "$@" >&2 &
    trap 'kill $! 2>/dev/null; rm -rf "$RAY_TMPDIR"' TERM
    wait $! || wait
    rm -rf "$RAY_TMPDIR"
}
export -f node

# shellcheck disable=SC2317  # a trap calls it
finish() {
    trap '' TERM
    # Told itself, srun would kill the other nodes before they have cleaned up.
    if [[ -n ${others-} ]]; then
        for _ in {1..30}; do
            kill -0 "$others" 2>/dev/null || break
            scancel --quiet --signal=TERM "$SLURM_JOB_ID" || true
            sleep 1
        done
    fi
    kill "$head" ${others:+"$others"} 2>/dev/null || true
    wait
}

# Without this file in its home, a Ray head asks the clouds' metadata addresses who hosts it.
mkdir "$RAY_TMPDIR/home"
echo "max_workers: 0" > "$RAY_TMPDIR/home/ray_bootstrap_config.yaml"
export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
HOME=$RAY_TMPDIR/home \
    node --head --port="${address##*:}" --include-dashboard=false --num-cpus="$SLURM_CPUS_ON_NODE" &
head=$!
trap finish EXIT

# The driver needs the head's own node, which registers some time after its port opens.
until timeout 20 ray status --address="$address" 2>/dev/null | grep -q CPU; do
    if ((SECONDS > 180)) || ! kill -0 "$head" 2>/dev/null; then
        echo "error: no Ray head answers at $address, which is this node's NodeAddr" >&2
        exit 1
    fi
    sleep 2
done

count=$((SLURM_JOB_NUM_NODES - 1))
if ((count > 0)); then
    # --no-kill: the run goes on when a node fails.
    srun --nodes="$count" --ntasks="$count" --exclude="$SLURMD_NODENAME" --cpu-bind=none --no-kill \
        bash -c 'node "$@"' node --address="$address" &
    others=$!
fi

# Not --address, which the driver would repeat in its advice: this cluster ends with the job.
RAY_ADDRESS=$address rollmill run "$@" &
driver=$!
# Shortly before the time limit, the driver saves its work and exits with 3.
trap 'kill "$driver" 2>/dev/null || true' TERM
wait "$driver" || true  # a signal ends this wait, and not the next
wait "$driver" && code=0 || code=$?
if ((code == 3)); then
    echo "Or, on the cluster, submit the same sbatch command again." >&2
fi
exit "$code"
