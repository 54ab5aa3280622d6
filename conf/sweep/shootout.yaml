# Every loader, yours in --config-dir too, at its default settings. One that is not installed is a skipped row.
grids:
  - loader: glob(*)
