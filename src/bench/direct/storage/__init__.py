"""Bytes from the page cache, a disk or a bucket."""
