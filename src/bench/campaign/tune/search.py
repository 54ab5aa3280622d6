"""Which point of a grid to try next. Optuna learns from results alone, so the results are all the state there is."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

_RANDOM_POINTS = 4


class Search:
    """`points` are each a loader and its varied settings. Numbers count by their rank, since grids are geometric."""

    def __init__(self, points: Sequence[tuple[str, dict[str, Any]]], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space: dict[str, BaseDistribution] = {
            "loader": CategoricalDistribution(list(dict.fromkeys(n for n, _ in points)))
        }
        self._params: list[dict[str, Any]] = [{"loader": loader} for loader, _ in points]
        for loader, key in dict.fromkeys((loader, key) for loader, settings in points for key in settings):
            own = {index: settings.get(key) for index, (name, settings) in enumerate(points) if name == loader}
            ordered = all(type(value) in (int, float) for value in own.values())
            own = own if ordered else {index: str(value) for index, value in own.items()}
            values = sorted(set(own.values()))  # type: ignore[type-var]
            self._space[f"{loader}/{key}"] = (
                IntDistribution(0, len(values) - 1) if ordered else CategoricalDistribution(values)
            )
            for index, value in own.items():
                self._params[index][f"{loader}/{key}"] = values.index(value) if ordered else value
        self.untried = list(range(len(points)))
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_POINTS, seed=seed)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self) -> int:
        """The untried point nearest to Optuna's wish. A loader that has had no turn comes first."""
        wish = self._study.ask(self._space)
        self._study.tell(wish, state=optuna.trial.TrialState.FAIL)  # Only points that were measured inform the search.
        had_a_turn = {params["loader"] for index, params in enumerate(self._params) if index not in self.untried}

        def distance(index: int) -> tuple[bool, bool, float]:
            params = self._params[index]
            steps = (abs(v - wish.params[k]) if isinstance(v, int) else v != wish.params[k] for k, v in params.items())
            return params["loader"] in had_a_turn, params["loader"] != wish.params["loader"], sum(steps)

        self.untried.remove(chosen := min(self.untried, key=distance))
        return chosen

    def tell(self, index: int, score: float) -> None:
        if index in self.untried:
            self.untried.remove(index)
        params = self._params[index]
        distributions = {key: self._space[key] for key in params}
        self._study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
