_target_: npy_loader.NpyRows
