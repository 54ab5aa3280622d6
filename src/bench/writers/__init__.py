"""The formats that the harness writes, and the data folder in which it keeps them."""
