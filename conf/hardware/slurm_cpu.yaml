# A SLURM job array on CPU nodes. null leaves a setting to the site, or derives it from the cases.
# Write shell variables as $NAME, since Hydra resolves those in braces. SBATCH_* variables that clash with a setting, or
# that change a job's size, logs or environment, are kept from sbatch with a warning.
# A requeued job goes on after its last finished trial. One that squeue does not list counts as alive while sacct says
# so. If accounting has missed its end, an administrator can mend that with `sacctmgr show runawayjobs`.
defaults:
  - auto
  - _self_
  - override /hydra/launcher@_global_.hydra.launcher: submitit_slurm

device: cpu
partition: null
prepare_partition: null  # For the CPU job that converts the data. null is `partition`.
account: null
qos: null
prepare_qos: null  # null is `qos`, or with a `prepare_partition` the site's default.
constraint: null
nodes: 1  # The ranks are spread evenly over them, one task each.
cpus: null  # For each rank. null is 8, or more for more workers, as far as the nodes have them.
mem_gb: null  # For each node. null covers the loader's buffers and, if it is small, the store's page cache.
timeout_min: null  # For each case. null follows from the window and the most trials that it may get.
exclusive: false  # Whole nodes, so that no neighbour disturbs the measurement.
max_jobs: 1  # Cases at once. Jobs that read the same storage slow each other down.
by_turns: false  # Run the cases by turns in one job, and so on one node. It asks for the time of all of them.
setup: []  # Shell lines to run first, such as `module load cuda`.
