"""Writing AnnData's on-disk layout a piece at a time, in HDF5 and in zarr."""
