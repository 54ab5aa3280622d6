_target_: on_the_double.OnTheDouble
