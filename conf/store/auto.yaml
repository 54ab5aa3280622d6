# The source where it lies if the loader reads it, and else the loader's first format.
# Setting any of these converts to that format with it, if the format has it.
chunk_size: null
shard_size: null
compressor: null
tiles: null
key_dim: null
sparse: null
