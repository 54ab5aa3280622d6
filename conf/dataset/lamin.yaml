# A collection of AnnData artifacts in LaminDB. Needs the extra `lamin`. files.yaml explains the other keys.
# Buckets are reached with your own credentials, or with none, and not with LaminHub's.
_target_: bench.datasets.lamin.Lamin
instance: ???  # owner/name
key: null  # The collection's key, for its latest version,
uid: null  # or its uid.
stream: false  # Read remote artifacts where they lie. false downloads them first.
layer: null
label: null
join: null
genes: null
gene_key: null
metadata: null
n_files: null
n_obs: null
default_seconds: 30
