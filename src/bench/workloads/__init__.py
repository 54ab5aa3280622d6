"""What gets timed. This code runs in the trial's own process."""
