#!/bin/bash
# Starts Ray on a Slurm allocation, and trains on it. It has not been tried on Slurm.
#
#   sbatch jobs/slurm.sh JOB.yaml output=/shared/runs/name
#
# Ten or eleven minutes before the time limit, the run saves and exits. Submitted again, it resumes.
#SBATCH --job-name=rlhf-ray
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@600
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# This script runs on the first node. Its own name may resolve to loopback, which other nodes cannot use.
head_ip=${HEAD_IP:-$(hostname --all-ip-addresses | cut -d' ' -f1)}
export RAY_ADDRESS=$head_ip:6379 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

ray start --head --node-ip-address="$head_ip" --port=6379
for node in "${nodes[@]:1}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$RAY_ADDRESS" --block &
done

# With exec, Slurm's signal goes to rlhf-ray alone, and Ray lives on while it saves.
exec rlhf-ray train "$@" cluster.nodes="$SLURM_JOB_NUM_NODES" cluster.wait_seconds=300
