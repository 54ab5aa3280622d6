# Your own data, which is only ever read.
# Files are taken in natural order (plate2 before plate10), and none may be matched twice. docs/atlas.md explains how
# unlike files are read as one. Labels are matched across files as text.
# A loader reads them in place if it knows their format, and they agree in format, dtype, genes and sparsity. `direct`
# also reads unlike files, layers and CSC in place. They are always converted if any is zipped, MuData, half precision,
# big-endian, or zarr in Fortran's order or with several compressors, and for an n_obs that ends inside a file. Such a
# sample's copy keeps the format, compression and chunk size of the whole.
# Parquet has Tahoe-100M's layout, and is always converted. Each row has a list `genes` of tokens and a list
# `expressions` of values, and any column that is no list is obs. A gene_metadata.parquet beside the files or in
# ../metadata/ names the tokens, by its columns token_id and gene_symbol or ensembl_id. A row's first token is dropped
# if it is no gene, since Tahoe-100M has a marker there.
# In a bucket, one .h5ad needs only the right to read, and a folder or a zarr also that to list. FSSPEC_S3_ANON=true
# leaves your credentials unused, and FSSPEC_S3_REQUESTER_PAYS=true agrees to pay. Any option of fsspec can be given so.
_target_: bench.datasets.files.Files
path: ???  # An .h5ad, .h5, .zarr, .zarr.zip or .parquet, an annbatch collection, a folder, a glob, a [list] or a URL.
stream: true  # For a URL: read it where it lies. false downloads it first.
layer: null  # A layer's name, or raw. null is X. With a [list], each file gives the first that it has.
label: null  # A column of obs to deliver with each batch.
join: null  # inner or outer, for files whose genes differ in set or order.
genes: null  # The dataset's columns: a file of names, or a [list]. With join=outer, a gene that a file lacks is zero.
gene_key: null  # The column of var that has the genes' names, or a [list]. Other files use their index.
metadata: null  # A CSV or Parquet file with further columns for obs, and a row for each file or cell.
n_files: null  # Take only the first so many files,
n_obs: null  # or rows, for a cheap first look.
default_seconds: 30
