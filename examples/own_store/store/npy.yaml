_target_: npy_store.Npy
dtype: float32
