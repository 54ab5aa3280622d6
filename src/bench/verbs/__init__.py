"""The commands that take ordinary options, one to a file."""
