# annbatch's pre-shuffled collection. The settings are those of zarr.yaml.
defaults: [zarr, _self_]
_target_: bench.stores.zarr.ZarrShuffled
