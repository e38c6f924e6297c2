# A whole copy of the model on each GPU of several machines. Start one launcher on each, as slurm.sbatch does, with
# --machine_rank, --main_process_ip, --num_machines, and --num_processes for all the machines together.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no" # leaves the choice to the `precision` setting
