# The standard run: five jobs on real counts, each at the loaders' defaults and with their settings in best/.
# See docs/standard.md. If you change a job, raise the version, here and in src/bench/results/standard.py.
# The command adds what depends on the machine: dataset.copies, the ranks of `node`, and the path of the genes.
common:
  +standard.version: 1
  loader: direct,annbatch,scdataset,scvi  # The leaders. A typed `loader` replaces them.
  repeats: 3
grids:
  - +standard.job: one_pass
    dataset: pbmc
    dataset.whole_n_obs: 100000000
    page_cache: out_of_core
    epochs: 1
  - +standard.job: many_epochs
    dataset: pbmc
    dataset.whole_n_obs: 1000000
    workload.model: vae
    epochs: 100
  - +standard.job: corpus
    dataset: pbmc_corpus
    epochs: 1
  - +standard.job: converted
    dataset: pbmc
    dataset.whole_n_obs: 100000000
    page_cache: out_of_core
    epochs: 10
  - +standard.job: node
    dataset: pbmc
    dataset.whole_n_obs: 100000000
    dataset.default_seconds: 8  # With several ranks a window cannot grow.
    page_cache: out_of_core
    epochs: 1
