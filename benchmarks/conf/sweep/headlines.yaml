# The README's table: the leaders of the field, on a sample that is large enough to stand for an atlas.
common: {dataset.default_seconds: 4}
grids:
  - {page_cache: out_of_core, loader: direct, store: [h5ad, zarr_compact]}
  - {page_cache: out_of_core, loader: annbatch, store: zarr_compact, loader.chunk_size: 1024, loader.preload_nchunks: 4}
  - {page_cache: out_of_core, loader: scdataset}
  - {page_cache: out_of_core, loader: scdataset, store: zarr_compact, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
  - {page_cache: warm, loader: [direct, scvi], genes: [null, 2000]}
  - {page_cache: out_of_core, genes: 2000, workload.model: vae, loader: direct, store: [h5ad, zarr_compact]}
  - {page_cache: out_of_core, genes: 2000, workload.model: vae, loader: annbatch, store: zarr_compact, loader.chunk_size: 1024, loader.preload_nchunks: 4}
  - {page_cache: out_of_core, genes: 2000, workload.model: vae, loader: scdataset, store: zarr_compact, loader.block_size: 1024, loader.fetch_factor: 4, loader.num_workers: 0}
