# The counts of pbmc.yaml as a corpus. Each study is a gzip CSC file of 1,500 cells, with only the genes that they
# show, in an order of its own. All are read as one vocabulary of 20,000 genes, with zeros for those that a file lacks.
_target_: bench.datasets.pbmc.Corpus
studies: 100
default_seconds: 4
