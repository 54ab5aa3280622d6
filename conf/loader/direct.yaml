# This project's own entry: reads .h5ad and zarr where they lie, with threads. See docs/direct.md.
# From a disk it keeps 32 reads in flight with O_DIRECT, or plain reads where that is refused. From a bucket it keeps 64
# ranged requests in flight, tries each up to four times, and notices a changed .h5ad only at the next epoch.
_target_: bench.loaders.direct.Direct
block_size: null  # Consecutive rows in one read. 1 is a true permutation. null is the quickest that mixes well.
buffer_size: null  # Rows that are shuffled together, in whole batches. null takes about 200 MB, or up to 1 GB for large chunks, CSC, buckets and groups.
threads: null  # Those that decode and copy at once. null is one for each CPU, up to 16.
direct_io: null  # Read past the page cache. null does so for files that would not stay in it.
# Keep the rows for later epochs. null does so if those of the whole dataset would fit in half the memory, unless
# page_cache is cold or out_of_core, they lie in a bucket, or they come as quickly from the page cache.
in_memory: null
# A folder in which to keep the rows instead. Each trial starts with an empty cache there, and removes it.
cache: null
