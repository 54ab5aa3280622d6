# This machine: its GPU if one works, and else its CPU. The result says which.
device: auto
transfer: pinned  # To a GPU: pinned copies one batch ahead on a side stream, and sync is a blocking x.to(device).
cpus: null  # For each rank. null shares out all that the process may use.
ranks: 1  # Consumers that split each epoch between them, one for each GPU, as in data-parallel training.
stage_dir: null  # Copy the store to this node-local folder first. $VARIABLES are read on the node.
