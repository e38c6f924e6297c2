# One process, on a GPU if there is one, else on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
mixed_precision: "no" # leaves the choice to the `precision` setting
