"""Optuna as a Ray Tune searcher that keeps its state in the sweep's own records, so that a sweep can resume."""

import json
from typing import Any, get_args

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from cfx_dist import console
from cfx_dist.config.commands import Dimension
from cfx_dist.config.run import RunSettings
from cfx_dist.training.trials import Sweep, Trial

RUNGS = (
    45,
    68,
    100,
)  # percent of the steps: consistency has its full weight at the first, and every loss at the second
RANDOM_TRIALS = 5
REDRAWS = 50


def distribution(key: str, dimension: Dimension, settings: RunSettings) -> BaseDistribution:
    if dimension.choices is not None:
        return CategoricalDistribution([",".join(c) if isinstance(c, list) else str(c) for c in dimension.choices])
    assert dimension.low is not None and dimension.high is not None
    field = type(settings).model_fields.get(key)
    if field is not None and _is_integer(field.annotation):
        return IntDistribution(round(dimension.low), round(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _is_integer(annotation: Any) -> bool:
    return annotation is int or any(map(_is_integer, get_args(annotation)))


class SweepSearcher(Searcher):
    """Suggests interrupted trials first. A new sweep starts with the defaults."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(metric="score", mode="max")
        self.sweep, self.trials = sweep, sweep.records()
        self.space = {key: distribution(key, dimension, sweep.base) for key, dimension in sweep.space.items()}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=sweep.base.seed + len(self.trials), n_startup_trials=RANDOM_TRIALS)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self.waiting = [trial for trial in self.trials if trial["status"] == "running"]
        self.live: dict[str, Trial] = {}
        for trial in self.trials:
            self._teach(trial)

    @property
    def remaining(self) -> int:
        return len(self.waiting) + max(self.sweep.options.trials - len(self.trials), 0)

    def suggest(self, trial_id: str) -> Any:
        if not self.waiting:
            values = self._untried() if self.trials else {}
            if values is None:
                return Searcher.FINISHED
            self.trials.append({"trial": len(self.trials), "values": values, "status": "running"})
            self.waiting.append(self.trials[-1])
            self.sweep.record(self.trials[-1])
        trial = self.live[trial_id] = self.waiting.pop(0)
        # As text, so that Tune neither flattens nor rewrites dotted keys.
        return {"number": trial["trial"], "trial": json.dumps(trial)}

    def _untried(self) -> dict[str, Any] | None:
        for attempt in range(REDRAWS):
            study = self.study if attempt < 3 else optuna.create_study(sampler=optuna.samplers.RandomSampler(attempt))
            values = study.ask(self.space).params
            if all(values != trial["values"] for trial in self.trials):
                return values
        return None

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.live[trial_id] |= json.loads(result["news"])

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        trial = self.live.pop(trial_id)
        if result and "news" in result:
            trial |= json.loads(result["news"])
        if error or "problem" in trial:
            trial |= {"status": "failed", "problem": trial.get("problem", "its process was lost again and again")}
        elif result and result.get("done"):
            trial["status"] = "finished" if trial.get("percent") == 100 else "stopped"
        self.sweep.record(trial)
        self._teach(trial)
        outcome = (
            trial.get("problem") or f"score {trial.get('score', 0):.3f} at {trial.get('percent', 0)}% of the steps"
        )
        values = ", ".join(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial["values"].items())
        console.say(f"Trial {trial['trial']} ({values or 'the defaults'}) {trial['status']}: {outcome}")

    def _teach(self, trial: Trial) -> None:
        if trial["values"] and trial["status"] in ("finished", "stopped"):
            known = optuna.trial.create_trial(params=trial["values"], distributions=self.space, value=trial["score"])
            self.study.add_trial(known)

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""


class SweepScheduler(ASHAScheduler):
    """Stops the worst third at each rung, but never the defaults, which the winner is compared with."""

    def __init__(self) -> None:
        super().__init__("percent", "score", "max", max_t=RUNGS[-1], grace_period=RUNGS[0], reduction_factor=1.5)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if trial.config["number"] == 0 and result["percent"] < RUNGS[-1] else decision
