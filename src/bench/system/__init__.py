"""What all of the harness needs of its surroundings: the terminal, the host, its disks, secrets and users' code."""
