# The settings that field.py measures beside each loader's defaults: the best that we know of, for each state of the
# cache. A loader may use any store that it can read. For one that is not here, we know of nothing better.
grids:
  - {page_cache: out_of_core, loader: direct, store: zarr_compact}
  - {page_cache: warm, loader: direct, store: h5ad_compact}
  - {page_cache: out_of_core, loader: annbatch, store: zarr_compact, loader.chunk_size: 1024, loader.preload_nchunks: 4}
  - {page_cache: warm, loader: annbatch, loader.chunk_size: 1024}
  - {page_cache: [warm, out_of_core], loader: scdataset, store: zarr_compact, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
  - {page_cache: [warm, out_of_core], loader: cellstream, loader.prefetch: 32}
  - {page_cache: out_of_core, loader: hf_datasets, store: parquet, store.shard_size: 1000, loader.max_buffer_input_shards: 64, loader.buffer_size: 8192}
  - {page_cache: [warm, out_of_core], loader: scdl, loader.num_workers: 4}
  - {page_cache: warm, loader: soma, loader.io_batch_size: 16384}
  - {page_cache: [warm, out_of_core], loader: tiledb_ml, loader.shuffle_buffer_size: 65536}
  - {page_cache: [warm, out_of_core], loader: anndata_backed, store: h5ad_compact}
  - {page_cache: [warm, out_of_core], loader: mapped_collection, store: h5ad_compact}
