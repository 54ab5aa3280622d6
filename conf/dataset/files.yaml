# Your own data, which is only ever read.
# Files are taken in natural order (plate2 before plate10), and none may be matched twice. A folder's .h5 files count
# only if it has no .h5ad or .zarr. Labels are matched across files as text.
# A loader reads them in place if it knows their format, and they agree in format, dtype, genes and sparsity. They are
# always converted if they are zipped, CSC, half precision, big-endian, older than anndata 0.7, or zarr in Fortran's
# order or with several compressors, and for a layer or an n_obs that ends inside a file. Such a sample's copy keeps the
# format, compression and chunk size of the whole.
# Parquet has Tahoe-100M's layout, and is always converted. Each row has a list `genes` of tokens and a list
# `expressions` of values, and any column that is no list is obs. A gene_metadata.parquet beside the files or in
# ../metadata/ names the tokens, by its columns token_id and gene_symbol or ensembl_id. A row's first token is dropped
# if it is no gene, since Tahoe-100M has a marker there.
# In a bucket, one .h5ad needs only the right to read, and a folder or a zarr also that to list. FSSPEC_S3_ANON=true
# leaves your credentials unused.
_target_: bench.datasets.files.Files
path: ???  # An .h5ad, .zarr, .zarr.zip or .parquet, an annbatch collection, a folder, a glob, a [list], or a URL.
stream: true  # For a URL: read it where it lies. false downloads it first.
layer: null  # A layer's name, or raw. null is X.
label: null  # A column of obs to deliver with each batch.
join: null  # inner or outer, for files whose genes differ in set or order.
n_files: null  # Take only the first so many files,
n_obs: null  # or rows, for a cheap first look.
default_seconds: 30
