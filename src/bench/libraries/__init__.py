"""What datasets, stores and loaders share of each library."""
