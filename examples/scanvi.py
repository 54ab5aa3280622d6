"""Train SCVI on files on disk, then SCANVI from it, and label the cells of a new file.

    python scanvi.py 'atlas/*.h5ad' new.h5ad

It writes the models scvi/ and scanvi/, latents.csv and labels.csv. Set the names below to those of your obs.
"""

import sys

import pandas as pd
import scvi

from bench.direct import DirectLoader
from bench.direct.scvi import ScviDataModule

BATCH, LABEL, UNLABELED = "site", "cell_type", "Unknown"
LAYER = None  # Where the raw counts are, if not in X: a layer's name, or "raw".
GENES = None  # A list of names, such as 2,000 highly variable genes. None is all that the files share.
EPOCHS = 20

atlas, new_file = sys.argv[1:]
in_atlas, in_new = (DirectLoader(paths, layer=LAYER, join="inner").var_names for paths in (atlas, new_file))
genes = in_atlas.intersection(in_new, sort=False) if GENES is None else GENES
loader = DirectLoader(atlas, batch_size=128, layer=LAYER, genes=genes)
new = DirectLoader(new_file, layer=LAYER, genes=genes)
train, validation = loader.split(0.9, 0.1)
module = ScviDataModule(train, validation, batch_key=BATCH)
labelled = ScviDataModule(
    train, validation, batch_key=BATCH, labels_key=LABEL, unlabeled_category=UNLABELED, model_name="SCANVI"
)
print(f"{len(genes):,} genes, and these classes, of which none should mean unlabeled: {labelled.labels[:-1]}")

model = scvi.model.SCVI(registry=module.registry)
model.train(datamodule=module, max_epochs=EPOCHS, check_val_every_n_epoch=1)
model.save("scvi", overwrite=True)
latents = model.get_latent_representation(dataloader=module.inference_dataloader())
pd.DataFrame(latents, index=[loader.obs.index, loader.obs[BATCH]]).to_csv("latents.csv")

model = scvi.model.SCANVI.from_scvi_model(model, UNLABELED, LABEL, registry=labelled.registry, datamodule=labelled)
model.train(datamodule=labelled, max_epochs=EPOCHS // 2)
model.save("scanvi", overwrite=True)

labels = model.predict(dataloader=labelled.inference_dataloader(new))
pd.Series(labels, index=new.obs.index, name=LABEL).to_csv("labels.csv")
