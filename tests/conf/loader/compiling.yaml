_target_: compiling.Compiling
