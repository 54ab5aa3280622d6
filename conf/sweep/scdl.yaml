# The number of workers is its only setting.
grids:
  - loader: scdl
    loader.num_workers: 0,1,2,4,8
