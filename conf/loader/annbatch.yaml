# Reads chunks of consecutive rows from sharded zarr with threads, and shuffles them in a buffer.
# Its workers must be spawned, so they take seconds to start, and direct_io and zarr_threads do not reach them.
_target_: bench.loaders.annbatch.Annbatch
chunk_size: 256  # Consecutive rows in one read.
preload_nchunks: null  # Chunks in the buffer, whose rows must be a multiple of batch_size. null is about 16,384 rows.
preload_to_gpu: null  # Shuffle on the GPU. null does so if there is one, and CuPy is installed.
use_torch_loader: false  # Wrap it in a DataLoader. Several workers need drop_last=true.
num_workers: null  # With use_torch_loader. null suits the CPUs and memory.
direct_io: null  # true has zarrs read past the page cache. null leaves it to zarr's config, where it is off.
zarr_threads: null  # zarr's threading.max_workers, which zarrs decodes with. null is one for each CPU.
zarr_concurrency: null  # zarr's async.concurrency. For a bucket, null is ZARR_ASYNC__CONCURRENCY, or else 64.
