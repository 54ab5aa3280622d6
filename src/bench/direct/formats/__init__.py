"""Where HDF5 and zarr keep a matrix's chunks, and how those are decoded."""
