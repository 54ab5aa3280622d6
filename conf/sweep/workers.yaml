# How each loader scales with worker processes.
common:
  drop_last: true  # annbatch needs it for several workers, so that all loaders get it.
  loader.num_workers: 0,1,2,4,8
grids:
  - loader: annbatch
    loader.use_torch_loader: true
  - loader: scdataset,mapped_collection
