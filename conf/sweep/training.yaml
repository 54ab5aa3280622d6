# Three training jobs, each on 2,000 genes and with the label as an extra: a plain shuffle, balanced classes, and one
# class in each batch. Set genes, extras or where for your own. A loader that cannot do a job is a skipped row.
common:
  loader: direct,annbatch,scdataset,mapped_collection,cellstream,soma
  genes: 2000
  extras: obs/${dataset.label}
grids:
  - {}
  - balance: ${dataset.label}
  - group_by: ${dataset.label}
