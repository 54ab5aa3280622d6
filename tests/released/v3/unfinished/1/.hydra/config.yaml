dataset:
  _target_: bench.datasets.generated.Generated
  n_obs: 60
  n_vars: 20
  nnz_per_row: 100
  n_files: 2
  seed: 0
  label: cell_line
  default_seconds: 3.0
store:
  _target_: bench.stores.h5ad.H5ad
  chunk_size: null
  compressor: null
loader:
  _target_: bench.loaders.anndata_backed.AnndataBacked
workload:
  _target_: bench.workloads.epoch.Epoch
  warmup_seconds: 0.0
  model: null
hardware:
  device: cpu
  transfer: pinned
  cpus: null
  ranks: 1
  stage_dir: null
  partition: null
  prepare_partition: null
  account: null
  qos: null
  prepare_qos: null
  constraint: null
  nodes: 1
  gpus: null
  gpu_type: null
  mem_gb: null
  timeout_min: null
  exclusive: false
  max_jobs: 1
  by_turns: false
  setup: []
mlflow:
  tracking_uri: null
  experiment: loaderbench
lamin:
  instance: null
  project: null
  key: loaderbench/results.parquet
batch_size: 8
shuffle: true
drop_last: false
seed: 0
n_samples: null
max_seconds: 1.0
repeats: 3
timeout_seconds: 600.0
page_cache: auto
output: null
step_ms: 0.0
data_dir: null
store_url: null
resume: false
dry_run: false
detach: false
genes: null
where: {}
extras: []
balance: null
group_by: null
cut_store: false
