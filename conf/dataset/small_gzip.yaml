# The counts of small.yaml as an atlas ships them: gzip .h5ad, in chunks of 76,905 values. 180 MB.
defaults: [small, _self_]
_target_: bench.datasets.generated.GeneratedGzip
