# A SLURM job array on GPU nodes. slurm_cpu.yaml has the other settings.
defaults: [slurm_cpu, _self_]
device: cuda
gpus: null  # For each node. null is one for each rank.
gpu_type: null  # As in --gres=gpu:TYPE:N.
