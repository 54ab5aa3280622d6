"""Which rows go into which batch. Nothing here knows a file or a thread."""
