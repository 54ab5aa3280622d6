_target_: plain.Plain
library: h5py
memory_gb: 0
rows_per_read: null
