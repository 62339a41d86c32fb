#!/usr/bin/env bash
# Runs a training command under `trainer-watcher run`, which also sets the exit status.
#
#   export TRAINER_WATCHER_NOTIFY=ntfys://ntfy.example.org/training
#   export TRAINER_WATCHER_STOP_ON_CRITICAL=1  # In a job array, stops only the affected task.
#   sbatch --gpus=8 watched-job.sh OUTPUT_DIR srun python train.py --output_dir OUTPUT_DIR
#
# See "Slurm" in docs/run.md.
#SBATCH --job-name=watched-job
set -eu

output_dir=${1:?usage: watched-job.sh OUTPUT_DIR COMMAND...}
shift
mkdir -p -- "$output_dir"

# Other users share the node's loopback interface, and other jobs its ports, so use a token and an
# ephemeral port, which is logged. The token file is unlinked while open, so no exit can leak it.
token_file=$(mktemp)
od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$token_file"
exec {token_fd}<"$token_file"
rm -- "$token_file"
token_file=/proc/$$/fd/$token_fd
echo "the web UI password is in $token_file on $HOSTNAME"

# With exec, the signals that Slurm sends to this script reach `run`, which forwards them.
exec trainer-watcher run --output-dir "$output_dir" --token-file "$token_file" \
  --listen "${TRAINER_WATCHER_LISTEN:-127.0.0.1:0}" -- "$@"
