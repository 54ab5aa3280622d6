_target_: paced.Paced
