"""Choose cells and genes with scanpy, train SCVI and then SCANVI, and label the cells of a new file. All stay on disk.

    python scanvi.py 'atlas/*.h5ad' new.h5ad

It writes the models scvi/ and scanvi/, latents.h5ad and labels.csv. Set the names below to those of your files.
"""

import sys

import anndata
import scanpy as sc
import scvi

from bench.direct import Atlas, DirectLoader
from bench.direct.scvi import ScviDataModule

BATCH, LABEL, UNLABELED = "site", "cell_type", "Unknown"  # BATCH can be "file".
LAYER = None  # Where the raw counts are, if not in X: a layer's name, "raw", or a list such as ["raw", "X"].
GENE_KEY = None  # The column of var that names the genes, in those files whose index does not.
METADATA = None  # A CSV file with a row for each file, and further columns for obs.
LEAST_GENES_IN_CELL, N_GENES = 200, 2000
EPOCHS = 20

paths, new_file = sys.argv[1:]
atlas = Atlas(paths, join="inner", layer=LAYER, gene_key=GENE_KEY, metadata=METADATA)
print(atlas)

quality, _ = sc.pp.calculate_qc_metrics(atlas.to_anndata(), percent_top=None)
atlas = atlas[quality["n_genes_by_counts"] >= LEAST_GENES_IN_CELL]
variable = sc.pp.highly_variable_genes(
    atlas.to_anndata(), flavor="seurat_v3", n_top_genes=min(N_GENES, atlas.shape[1]), batch_key=BATCH, inplace=False
)
genes = atlas.var_names[variable["highly_variable"]]

loader = DirectLoader(atlas[:, genes], batch_size=128)
# As in scVI's own handling of a query, a gene that the new file lacks is zero.
new = DirectLoader(Atlas(new_file, genes=genes, join="outer", layer=LAYER, gene_key=GENE_KEY))
train, validation = loader.split(0.9, 0.1)
module = ScviDataModule(train, validation, batch_key=BATCH)
labelled = ScviDataModule(
    train, validation, batch_key=BATCH, labels_key=LABEL, unlabeled_category=UNLABELED, model_name="SCANVI"
)
print(f"{len(atlas):,} cells pass. None of their classes should mean unlabeled: {labelled.labels[:-1]}")

model = scvi.model.SCVI(registry=module.registry)
model.train(datamodule=module, max_epochs=EPOCHS, check_val_every_n_epoch=1)
model.save("scvi", overwrite=True)
latents = model.get_latent_representation(dataloader=module.inference_dataloader())
anndata.AnnData(obs=loader.atlas.obs, obsm={"X_scVI": latents}).write_h5ad("latents.h5ad")

model = scvi.model.SCANVI.from_scvi_model(model, UNLABELED, LABEL, registry=labelled.registry, datamodule=labelled)
model.train(datamodule=labelled, max_epochs=EPOCHS // 2)
model.save("scanvi", overwrite=True)

labels = model.predict(dataloader=labelled.inference_dataloader(new))
new.atlas.obs[["file"]].assign(**{LABEL: labels}).to_csv("labels.csv")
