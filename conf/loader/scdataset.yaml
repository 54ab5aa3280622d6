# Fetches several batches' worth of random blocks at once, from .h5ad or zarr, and shuffles them.
# It deals whole fetches to ranks and workers, so a small dataset leaves some idle.
_target_: bench.loaders.scdataset.ScDataset
block_size: 16  # Consecutive rows in one read.
fetch_factor: null  # Batches in one fetch. null is 16 to 256, for about 16,384 rows, if memory and data allow.
num_workers: null  # null suits the CPUs and memory.
prefetch_factor: null  # Batches queued for each worker. null is fetch_factor + 1.
fetch: runs  # runs reads each block as one slice. anncollection is the much slower route of the tutorials.
zarr_concurrency: null  # zarr's async.concurrency. For a bucket, null is ZARR_ASYNC__CONCURRENCY, or else 64.
