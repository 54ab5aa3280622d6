# With both at null, a source that is .h5ad already is read where it lies.
_target_: bench.stores.h5ad.H5ad
chunk_size: null  # Rows in an HDF5 chunk, on average. null writes 16, or for gzip an atlas's 76,905 values.
compressor: null  # none, gzip, lzf, lz4 or zstd. null writes none.
