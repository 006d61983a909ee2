#!/usr/bin/env bash
#SBATCH --job-name=mgdense
#SBATCH --output=mgdense-%j.out
#SBATCH --error=mgdense-%j.log
#SBATCH --ntasks-per-node=1
#
# Starts a Dask cluster on the allocation, runs `mgdense "$@"` on it, and exits with its status.
# shellcheck disable=SC2317 # it takes what only a trap calls for unreachable
set -euo pipefail

fail() {
  echo "mgdense.sbatch: $2" >&2
  exit "$1"
}

[[ -n ${SLURM_JOB_ID:-} && $# -gt 0 ]] ||
  fail 2 "usage: sbatch [OPTIONS] mgdense.sbatch COMMAND [ARGUMENTS]"
# Slurm runs a copy of this file, so its own path says nothing.
hosts=${MGDENSE_DEPLOY:-${SLURM_SUBMIT_DIR:-.}/deploy}/hosts
[[ -x $hosts/worker ]] || fail 2 "no $hosts/worker; set MGDENSE_DEPLOY to the deploy folder"

job=$(mktemp -d "${MGDENSE_SHARED:-$PWD}/.mgdense-$SLURM_JOB_ID.XXXXXX")
scheduler='' client=''

# Waits for our background processes, for at most the given seconds.
settle() {
  local deadline=$((SECONDS + $1))
  while [[ -n $(jobs -pr) ]] && ((SECONDS < deadline)); do sleep 0.2; done
}

clean_up() {
  set +e
  trap '' TERM INT
  rm -rf "$job" # first, since Slurm's SIGKILL may cut the rest short
  if [[ -n $client ]]; then
    kill "$client" 2>/dev/null
    timeout 10 tail --pid "$client" --sleep-interval 0.2 -f /dev/null
  fi
  # A closing scheduler closes its workers, which then delete what they spilled. Signalling srun
  # would kill them outright; Slurm does that to whatever is left when this script ends.
  [[ -z $scheduler ]] || kill "$scheduler" 2>/dev/null
  settle 15
}
trap clean_up EXIT
trap 'exit 143' TERM
trap 'exit 130' INT

# One task on each node, so that its workers see each other's GPUs, as NVLink needs.
each_node=(srun --export=ALL --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)
# Since Slurm 22.05, srun does not inherit this.
each_node+=(--cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")

if [[ ${SLURM_GPUS_ON_NODE:-0} -gt 0 ]]; then
  export MGDENSE_DEVICE=cuda
  workers=$("${each_node[@]}" printenv SLURM_GPUS_ON_NODE | awk '{ n += $1 } END { print n }')
  count=()
else
  export MGDENSE_DEVICE=cpu
  workers=$((SLURM_JOB_NUM_NODES * ${SLURM_CPUS_PER_TASK:-1}))
  count=(--nworkers "${SLURM_CPUS_PER_TASK:-1}")
fi
echo "mgdense.sbatch: starting $workers $MGDENSE_DEVICE worker(s)" >&2

if [[ ${MGDENSE_PROTOCOL:-tls} == tls && -z ${MGDENSE_CERTS:-} ]]; then
  export MGDENSE_CERTS=$job/certs
  "$hosts/certificates" "$MGDENSE_CERTS"
fi
# Other users of a node can reach its loopback, so the HTTP servers get no pages.
export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES='[]' DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'
file=$job/scheduler.json
network=(--scheduler-file "$file")
[[ -z ${MGDENSE_INTERFACE:-} ]] || network+=(--interface "$MGDENSE_INTERFACE")

"$hosts/scheduler" "${network[@]}" --port 0 --no-dashboard --dashboard-address 127.0.0.1:0 >&2 &
scheduler=$!
until [[ -s $file ]]; do
  kill -0 "$scheduler" 2>/dev/null || fail 3 "the scheduler did not start; see above"
  sleep 0.2
done
"${each_node[@]}" "$hosts/worker" "${network[@]}" "${count[@]}" --death-timeout 120 >&2 &

# In the background, because bash runs no trap while it waits for a command in the foreground.
"$hosts/client" "$@" --scheduler-file "$file" --wait-for-workers "$workers" \
  --device "$MGDENSE_DEVICE" &
client=$!
status=0
wait "$client" || status=$?
client=''
exit "$status"
