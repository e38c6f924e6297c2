#!/usr/bin/env bash
# From the root of the checkout, with its environment active and the output on a shared file system:
#
#   sbatch accelerate_configs/slurm.sbatch -m rlhf train run.yaml --output /shared/runs/first
#   CONFIG=accelerate_configs/fsdp2.yaml sbatch accelerate_configs/slurm.sbatch recipes/sentiment.py --output ...
#
# Two minutes before the time limit, SIGTERM makes the run save and stop. Submit the same line again to go on.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # the time to save. In torch 2.11 it is always 30 s

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# The inner shell runs on each machine, where SLURM_NODEID is that machine's number.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "${CONFIG:-accelerate_configs/multi_machine.yaml}" \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first" \
  --main_process_port "${PORT:-29500}" \
  "$@"
