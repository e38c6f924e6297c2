#!/usr/bin/env bash
# Each machine trains on its first six GPUs, and runs a vLLM server on the last two. docs/scaling.md has the arithmetic.
# From the root of the checkout, with its environment active and the output on a shared file system:
#
#   sbatch accelerate_configs/slurm_vllm.sbatch MODEL -m rlhf train run.yaml --output /shared/runs/first
#
# The servers' flags are for whole weights. For an adapter, take those that `rlhf check` prints.
# Anyone who can reach a server's port can replace its weights, so use this only on a network that you trust.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

if [ -z "${SERVER_URLS:-}" ]; then # this is the batch script, which runs itself again on each machine
  mapfile -t machines < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  SERVER_URLS=$(printf 'http://%s:8000,' "${machines[@]}")
  VLLM_API_KEY=$(head -c 24 /dev/urandom | base64)
  export SERVER_URLS VLLM_API_KEY FIRST_MACHINE=${machines[0]}
  exec srun --kill-on-bad-exit --wait 0 bash accelerate_configs/slurm_vllm.sbatch "$@"
fi

model=$1
shift
# Slurm's SIGTERM reaches the server too. The run then saves without it, and the end of the job step ends the rest.
CUDA_VISIBLE_DEVICES=6,7 VLLM_SERVER_DEV_MODE=1 vllm serve "$model" --host "$SLURMD_NODENAME" --port 8000 \
  --dtype bfloat16 --logprobs-mode processed_logprobs --generation-config vllm --load-format safetensors \
  --max-model-len auto --tensor-parallel-size 2 --weight-transfer-config '{"backend": "nccl"}' &
server=$!
until curl --silent --fail --noproxy '*' "http://$SLURMD_NODENAME:8000/health"; do
  kill -0 "$server" # this ends the job if the server has exited
  sleep 5
done

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # the time to save. In torch 2.11 it is always 30 s
exec accelerate launch --config_file accelerate_configs/fsdp2.yaml \
  --num_machines "$SLURM_NNODES" --machine_rank "$SLURM_NODEID" --num_processes "$((6 * SLURM_NNODES))" \
  --main_process_ip "$FIRST_MACHINE" --main_process_port "${PORT:-29500}" \
  "$@" --model "$model" --engine "$SERVER_URLS"
