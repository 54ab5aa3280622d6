_target_: clocked.Clocked
