# The public Tahoe-100M atlas: 314 GB in 14 plates. Try dataset.n_files=1, or the key Tahoe100M_tiny_h5ad, first.
defaults: [lamin, _self_]
instance: laminlabs/arrayloader-benchmarks
key: Tahoe100M_h5ad  # Or Tahoe100M_zarr.
label: cell_line
