# It has no settings, so this sweeps the file that it reads.
grids:
  - loader: anndata_backed
    store: h5ad
    store.chunk_size: 1,16
    store.compressor: none,gzip
