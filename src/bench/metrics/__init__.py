"""From what a trial recorded to its figures: the rate, the mixing, the audit and the warnings."""
