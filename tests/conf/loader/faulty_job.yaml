_target_: faulty.FaultyJob
