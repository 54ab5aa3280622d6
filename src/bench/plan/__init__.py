"""A config as a case, and the cases of a campaign as plain data."""
