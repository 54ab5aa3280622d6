"""Batches from the host to the device. The harness and `DirectLoader` both use it, so no loader gets a better way."""
