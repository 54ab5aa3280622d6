# annbatch's pre-shuffled collection. The settings are those of zarr.yaml.
# Random blocks of 256 rows fill a buffer of 512 MB, whose rows are permuted and written.
defaults: [zarr, _self_]
_target_: bench.stores.zarr.ZarrShuffled
