# Sharded zarr v3 in the source's order. With all at null, a source that is zarr already is read where it lies.
_target_: bench.stores.zarr.Zarr
chunk_size: null  # Rows in a chunk, on average. null writes 64.
shard_size: null  # Rows in a shard, which is one file: a multiple of chunk_size. null writes about 256 MB of rows.
compressor: null  # none, gzip, lz4 (through blosc) or zstd. null writes lz4.
