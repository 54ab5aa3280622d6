# Override anything on the command line: `bench loader=scdataset batch_size=4096`. Add -m to sweep over key=a,b.
defaults:
  - _self_
  - dataset: small
  - loader: annbatch
  - store: auto
  - workload: epoch
  - hardware: auto
  - sweep: null
  - override hydra/sweeper: loaderbench  # It plans the cases of a command as one campaign.
  # The terminal shows progress, and each case has a log of its own.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# The same for every loader, and never adjusted: a loader that cannot honour them is skipped.
batch_size: 1024
shuffle: true
drop_last: false
seed: 0  # Each trial derives its own from it.

# The training job, which is also the same for every loader. See docs/training.md.
genes: null  # A count, a list of names, or a file of them. null is all.
where: {}  # The cells to keep, by columns of obs: where.donor=[a,b].
extras: []  # What else a batch carries: [obs/age,obsm/X_pca,layers/spliced,total].
balance: null  # A column of obs, or a list, whose classes are drawn equally often, with replacement.
group_by: null  # A column of obs, or a list. Each batch holds one of their values.
cut_store: false  # Write a store that has only these genes and cells, and time that.
epochs: null  # Rank by the time for so many epochs of the whole dataset, with converting and opening.

# The timed window ends at whichever of these is set and comes first. With neither it is dataset.default_seconds, and
# grows to at most 120 s for a loader that refills its buffer too seldom.
n_samples: null  # -1 is one whole epoch.
max_seconds: null

# Trials for each case, each in a fresh process. The cases take turns. null is 3, and then up to 10 for the cases that
# are too close to call.
repeats: null
timeout_seconds: 600  # How long a trial may go without delivering a batch.
# warm, cold, asis, or out_of_core: the rate if the store were far larger than memory. auto is out_of_core for a sample
# of a dataset that would not fit in memory. Otherwise it is warm if the store fits in half the memory, and else asis.
page_cache: auto
output: null  # The batches' layout: native, sparse or dense. null is dense on a GPU or for a model, and else native.
step_ms: 0  # An emulated training step after each batch.

data_dir: null  # Generated data and stores. null is BENCH_DATA_DIR, or else the user's cache folder.
store_url: null  # Upload the store to a folder below this URL, such as s3://bucket/bench, and stream it from there.
resume: false  # With the hydra.sweep.dir of an earlier campaign: run only the trials that it lacks.
dry_run: false  # Print the plan, and the sbatch scripts.
detach: false  # Submit to SLURM and return. `bench sync` collects the results.

mlflow:
  tracking_uri: null  # null is MLFLOW_TRACKING_URI, or else mlflow.db in the working folder.
  experiment: loaderbench

lamin:
  instance: null  # owner/name: also track the campaign as a run there.
  project: null
  key: loaderbench/results.parquet  # The artifact that gains the campaign's rows, in a new version.

hydra:
  job:
    name: bench
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}
