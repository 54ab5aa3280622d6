# Workers are its only setting.
grids:
  - loader: mapped_collection
    loader.num_workers: 0,1,2,4,8
