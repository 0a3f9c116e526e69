"""Optuna and ASHA for Ray Tune. Both keep their state in the sweep's own records, so that a sweep can resume."""

import json
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from cfx_dist import console
from cfx_dist.config.commands import Dimension
from cfx_dist.config.run import RunSettings
from cfx_dist.config.spaces import takes_fractions
from cfx_dist.errors import UserError
from cfx_dist.training.trials import RUNGS, Sweep, Trial

RANDOM_TRIALS = 5
GUIDED_DRAWS, DRAWS = 3, 200


def _distribution(key: str, dimension: Dimension, settings: RunSettings) -> BaseDistribution:
    if dimension.choices is not None:
        return CategoricalDistribution(dimension.choices)
    assert dimension.low is not None and dimension.high is not None
    if takes_fractions(key, dimension, settings):
        return FloatDistribution(dimension.low, dimension.high, log=dimension.log)
    return IntDistribution(round(dimension.low), round(dimension.high), log=dimension.log)


class SweepSearcher(Searcher):
    """Suggests interrupted and failed trials first. A new sweep starts with the defaults."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(metric="score", mode="max")
        self.sweep, self.trials = sweep, sweep.records()
        self.space = {key: _distribution(key, dimension, sweep.base) for key, dimension in sweep.space.items()}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = sweep.base.seed + len(self.trials)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self.random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        self.waiting = [trial for trial in self.trials if trial["status"] in ("unfinished", "failed")]
        self.live: dict[str, Trial] = {}
        self.notices: set[str] = set()
        self.problem: UserError | None = None
        """Why a record could not be written. Raised inside Tune, it would be blamed on a trial."""
        for trial in self.trials:
            self._teach(trial)

    @property
    def remaining(self) -> int:
        return len(self.waiting) + max(self.sweep.options.trials - len(self.trials), 0)

    def suggest(self, trial_id: str) -> Any:
        number = self.sweep.free_number({trial["trial"] for trial in self.trials})
        if not self.waiting and (values := self._untried() if number else {}) is not None:
            self.trials.append({"trial": number, "values": values, "rungs": {}})
            self.waiting.append(self.trials[-1])
        if self.waiting:
            trial = self.live[trial_id] = self.waiting.pop(0)
            trial.pop("problem", None)
            self._record(trial, status="unfinished")
            if not self.problem:
                return {"number": trial["trial"]}
        return Searcher.FINISHED

    def _untried(self) -> dict[str, Any] | None:
        for draw in range(DRAWS):
            study = self.study if draw < GUIDED_DRAWS else self.random
            asked = study.ask(self.space)
            study.tell(asked, state=optuna.trial.TrialState.FAIL)  # which it ignores: it learns from `_teach` alone
            if all(asked.params != trial["values"] for trial in self.trials):
                return asked.params
        return None

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._hear(self.live[trial_id], result, "unfinished")

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        trial = self.live.pop(trial_id)
        if error or (result and "problem" in result):
            problem = result["problem"] if result else "Its process was lost again and again."
            self._record(trial, status="failed", problem=problem)
            self._say(trial, f"failed: {problem}")
        elif result and result.get("done"):
            self._hear(trial, result, "finished" if result["percent"] == RUNGS[-1] else "stopped")
            self._teach(trial)

    def _hear(self, trial: Trial, result: dict[str, Any], status: str) -> None:
        for notice in result.get("notices", "").splitlines():
            if notice not in self.notices:
                self.notices.add(notice)
                console.say(notice)
        percent, score = result["percent"], result["score"]
        rungs = trial["rungs"] | {str(percent): score}
        self._record(trial, **json.loads(result["scores"]), status=status, percent=percent, rungs=rungs)
        self._say(trial, f"{'goes on' if status == 'unfinished' else status}: score {score:.3f} at {percent}%")

    def _record(self, trial: Trial, /, **changes: Any) -> None:
        trial |= changes
        try:
            self.sweep.record(trial)
        except UserError as error:
            self.problem = error

    def _say(self, trial: Trial, news: str) -> None:
        values = ", ".join(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial["values"].items())
        console.say(f"Trial {trial['trial']} ({values or 'the defaults'}) {news}")

    def _teach(self, trial: Trial) -> None:
        if trial["values"] and trial["status"] in ("finished", "stopped"):
            known = optuna.trial.create_trial(params=trial["values"], distributions=self.space, value=trial["score"])
            self.study.add_trial(known)

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""


class SweepScheduler(ASHAScheduler):
    """Stops the worst third at each rung, but never the defaults, which the winner is compared with."""

    def __init__(self, earlier: list[Trial]) -> None:
        super().__init__("percent", "score", "max", max_t=RUNGS[-1], grace_period=RUNGS[0], reduction_factor=1.5)
        for trial in earlier:
            for percent, score in trial["rungs"].items():
                self._brackets[0].on_result(SimpleNamespace(trial_id=trial["trial"]), int(percent), score)  # type: ignore[arg-type]

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if trial.config["number"] == 0 and result["percent"] < RUNGS[-1] else decision
