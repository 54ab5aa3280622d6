_target_: paced.Frugal
