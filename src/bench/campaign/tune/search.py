"""Which point of a grid to try next. Optuna learns from results alone, so the results are all the state there is."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

_RANDOM_POINTS = 4


class Search:
    """`points` are each a loader's name and its varied settings. The methods refer to a point by its position."""

    def __init__(self, points: Sequence[tuple[str, dict[str, Any]]], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        loaders = list(dict.fromkeys(loader for loader, _ in points))
        self.untried = list(range(len(points)))
        self._space: dict[str, BaseDistribution] = {"loader": CategoricalDistribution(loaders)}
        self._params: list[dict[str, Any]] = [{"loader": loader} for loader, _ in points]
        for loader, key in dict.fromkeys((loader, key) for loader, settings in points for key in settings):
            values = {index: settings.get(key) for index, (name, settings) in enumerate(points) if name == loader}
            self._add_dimension(f"{loader}/{key}", values)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_POINTS, seed=seed)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self) -> int:
        """The untried point that is nearest to what Optuna suggests. A loader that has had no turn comes first."""
        trial = self._study.ask(self._space)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Only measured points may inform the search.
        suggested = trial.params
        had_a_turn = {params["loader"] for index, params in enumerate(self._params) if index not in self.untried}

        def distance(index: int) -> tuple[bool, bool, int]:
            params = self._params[index]
            steps = sum(_steps_between(value, suggested[name]) for name, value in params.items())
            return params["loader"] in had_a_turn, params["loader"] != suggested["loader"], steps

        chosen = min(self.untried, key=distance)
        self.untried.remove(chosen)
        return chosen

    def tell(self, index: int, score: float) -> None:
        if index in self.untried:
            self.untried.remove(index)
        params = self._params[index]
        distributions = {key: self._space[key] for key in params}
        self._study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))

    def _add_dimension(self, name: str, values: dict[int, Any]) -> None:
        """Numbers count by their rank and not by their size, since grids are geometric. Other values have no order."""
        if all(type(value) in (int, float) for value in values.values()):
            ascending = sorted(set(values.values()))
            self._space[name] = IntDistribution(0, len(ascending) - 1)
            for index, value in values.items():
                self._params[index][name] = ascending.index(value)
        else:
            self._space[name] = CategoricalDistribution(sorted(set(map(str, values.values()))))
            for index, value in values.items():
                self._params[index][name] = str(value)


def _steps_between(value: int | str, other: Any) -> int:
    if isinstance(value, int):
        return int(abs(value - other))
    return 0 if value == other else 1
