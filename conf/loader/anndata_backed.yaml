# The baseline: random rows of `anndata.read_h5ad(path, backed="r")`, in the training process.
_target_: bench.loaders.anndata_backed.AnndataBacked
