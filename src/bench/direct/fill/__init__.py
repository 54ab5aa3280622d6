"""Buffers, and the threads that fill them with rows."""
