"""Watch a trial's use of memory, CPUs, disk, network and GPUs from outside its process."""
