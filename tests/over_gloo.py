"""Runs the cases of on_processes.py with gloo as the backend, since NCCL refuses two ranks on one GPU."""

import sys
from pathlib import Path

import torch

from tests import on_processes

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    models, folder = map(Path, sys.argv[1:3])
    for case in on_processes.FEW_CASES:
        on_processes.run_case(models, case, folder, device=sys.argv[3])
