# Generated counts with the genes, density, plates and cell lines of Tahoe-100M. 11 GB for each million rows.
defaults: [small, _self_]
n_obs: 200000
n_vars: 62710
n_files: 14
default_seconds: 30
