# Does the rate hold as the collection grows? Give dataset.n_obs=... for other sizes.
grids:
  - loader: annbatch,scdataset,mapped_collection
    dataset.n_obs: 25000,100000,400000
