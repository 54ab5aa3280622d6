_target_: faulty.Absent
