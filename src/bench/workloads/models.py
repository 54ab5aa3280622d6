"""The built-in models. Each is written as a user's own would be: a function that returns the training step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.cells.batch import Batch
from bench.contracts import Step

_TINY = 1e-8


def mlp(n_genes: int, n_classes: int, device: torch.device, hidden: int = 128) -> Step:
    """A classifier with one hidden layer."""
    model = nn.Sequential(nn.Linear(n_genes, hidden), nn.ReLU(), nn.Linear(hidden, max(2, n_classes)))

    def loss(x: Tensor, labels: Tensor | None) -> Tensor:
        targets = torch.zeros(len(x), dtype=torch.int64, device=device) if labels is None else labels
        return nn.functional.cross_entropy(model(x), targets, ignore_index=-1)

    return _adam_step(model.to(device), loss)


def vae(n_genes: int, n_classes: int, device: torch.device, hidden: int = 128, latent: int = 10) -> Step:
    """A variational autoencoder with scVI's default sizes."""
    model = _Vae(n_genes, hidden, latent)
    return _adam_step(model.to(device), lambda x, _: model(x))


class _Vae(nn.Module):
    """Counts are negative binomial, with a mean that is a share of the cell's total, and a dispersion for each gene."""

    def __init__(self, n_genes: int, hidden: int, latent: int) -> None:
        super().__init__()
        # scVI normalises over the batch, which fails on a last batch of one row.
        self.encoder = nn.Sequential(
            nn.Linear(n_genes, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, n_genes), nn.Softmax(dim=1)
        )
        self.log_dispersion = nn.Parameter(torch.zeros(n_genes))

    def forward(self, counts: Tensor) -> Tensor:
        """The loss: the negative of the evidence lower bound, without the terms that have no gradient."""
        centre, log_variance = self.encoder(counts.log1p()).chunk(2, dim=1)
        latents = centre + torch.randn_like(centre) * (log_variance / 2).exp()
        mean = self.decoder(latents) * counts.sum(dim=1, keepdim=True) + _TINY
        dispersion = self.log_dispersion.exp()
        log_likelihood = (
            torch.lgamma(counts + dispersion)
            - torch.lgamma(dispersion)
            + dispersion * self.log_dispersion
            + counts * mean.log()
            - (counts + dispersion) * (mean + dispersion).log()
        )
        divergence = (centre.square() + log_variance.exp() - log_variance - 1) / 2
        loss: Tensor = (divergence.sum(dim=1) - log_likelihood.sum(dim=1)).mean()
        return loss


def _adam_step(model: nn.Module, loss: Callable[[Tensor, Tensor | None], Tensor]) -> Step:
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        loss(batch.x.to_dense().flatten(1), batch.labels).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return step
