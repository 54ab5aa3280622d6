# The source where it lies if the loader reads it, and else the loader's first format.
# Setting any of these converts to that format with it, if the format has it.
# A store holds X, the genes' names, the label, and each categorical column that all files have, up to 10,000
# categories. It is written again if the files change in path, size or modification time. A killed conversion
# starts over.
chunk_size: null
shard_size: null
compressor: null
tiles: null
key_dim: null
sparse: null
