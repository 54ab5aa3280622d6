# The store to train from: one shuffled zarr AnnData with all of obs, in the narrowest dtypes that lose nothing.
# See docs/direct.md.
# Chunks hold 65,536 values, with byte shuffle and LZ4, inside shards. A column of obs that some files lack has missing
# values there, and one that mixes numbers and text is categorical. `path` must lie outside the dataset's
# folders. `bench cache remove` never deletes a store that has a `path`.
_target_: bench.stores.zarr_compact.ZarrCompact
path: null  # Where to write it, such as /scratch/atlas.zarr. It must not exist yet. null is the data folder.
layers: []  # Layers to keep besides the matrix, such as [spliced,unspliced].
obsm: []  # Entries of obsm to keep, such as [X_pca].
