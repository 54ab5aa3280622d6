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
GENES = None  # A list of names, such as 2,000 highly variable genes. None is all.
EPOCHS = 20

atlas, new_file = sys.argv[1:]
loader = DirectLoader(atlas, batch_size=128, layer=LAYER, genes=GENES)
train, validation = loader.split(0.9, 0.1)

module = ScviDataModule(train, validation, batch_key=BATCH)
model = scvi.model.SCVI(registry=module.registry)
model.train(datamodule=module, max_epochs=EPOCHS, check_val_every_n_epoch=1)
model.save("scvi", overwrite=True)
latents = model.get_latent_representation(dataloader=module.inference_dataloader())
pd.DataFrame(latents, index=loader.obs.index[loader.rows]).to_csv("latents.csv")

module = ScviDataModule(
    train, validation, batch_key=BATCH, labels_key=LABEL, unlabeled_category=UNLABELED, model_name="SCANVI"
)
model = scvi.model.SCANVI.from_scvi_model(model, UNLABELED, LABEL, registry=module.registry, datamodule=module)
model.train(datamodule=module, max_epochs=EPOCHS // 2)
model.save("scanvi", overwrite=True)

new = DirectLoader(new_file, layer=LAYER, genes=loader.var_names)
labels = model.predict(dataloader=module.inference_dataloader(new))
pd.Series(labels, index=new.obs.index, name=LABEL).to_csv("labels.csv")
