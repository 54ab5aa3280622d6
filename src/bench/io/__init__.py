"""The harness's files: the formats that it writes, and the data folder."""
