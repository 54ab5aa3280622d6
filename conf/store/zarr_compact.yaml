# The store to train from: one shuffled zarr AnnData with all of obs, in the narrowest dtypes that lose nothing.
# Writing it reads the source twice. See docs/direct.md.
_target_: bench.stores.zarr_compact.ZarrCompact
path: null  # Where to write it, such as /scratch/atlas.zarr. It must not exist yet. null is the data folder.
layers: []  # Layers to keep besides the matrix, such as [spliced,unspliced].
obsm: []  # Entries of obsm to keep, such as [X_pca].
