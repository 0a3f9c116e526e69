"""The work of a sweep's trials, and their records. Needs no Ray."""

import copy
import csv
import hashlib
import io
import itertools
import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from cfx_dist import claims, console
from cfx_dist.checksums import read_record, write_record
from cfx_dist.classifiers.forms import anchored
from cfx_dist.config.commands import Dimension, SweepSettings
from cfx_dist.config.recipes import build_settings, flatten, to_yaml
from cfx_dist.config.run import SMALL_SIDE, RunSettings
from cfx_dist.data.split import Split
from cfx_dist.errors import DamagedFileError, UserError
from cfx_dist.evaluation.figures import sweep_plot
from cfx_dist.evaluation.scores import Scores
from cfx_dist.inference.batch import as_text
from cfx_dist.methods.base import Generator, Method
from cfx_dist.storage import Location
from cfx_dist.training.examiner import Examiner
from cfx_dist.training.folders import added_since, decisive, filled_from
from cfx_dist.training.preflight import inspect, prepare
from cfx_dist.training.run import finish, measure, pretrained_autoencoder, train
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

RUNGS = (45, 68, 100)
"""Percent of the steps at which trials are compared. By the first, consistency has its full weight."""
SWEEP_TWIN_SEED = 2000  # not the seed of a run's own twins, which score the winner
_SHOWN = ("score", "confirmed_flip_rate", "flip_rate", "mean_edit")
_FORMAT_1_WEIGHTS = {"gate_weight": 0.1, "edit_weight": 0.0}  # its defaults above 96 px, which a sweep did not store
_PATHS = ("data", "classifier.path", "classifier.weights", "autoencoder")

Trial = dict[str, Any]
"""`trial` (its number), `values`, `status` (unfinished, stopped, finished or failed), `rungs` and its latest scores."""


@dataclass(frozen=True)
class Rung(console.Event):
    """A trial's validation scores on the way."""

    percent: int = 0
    scores: Scores = field(default_factory=dict)


@dataclass(frozen=True)
class Sweep:
    base: RunSettings
    space: dict[str, Dimension]
    options: SweepSettings

    @staticmethod
    def claim(
        base: RunSettings, space: dict[str, Dimension], options: SweepSettings, gpus: Callable[[], float]
    ) -> "Sweep":
        """Check a sweep and take its folder. More trials, time or workers may be asked for later, and nothing else."""
        out = Location.of(base.out)
        stored = claims.SWEEP.earlier(out)
        base, inputs = inspect(base, classifier_checked=stored is not None)
        space = {
            key: each.but(choices=[*map(anchored, each.choices)]) if key in _PATHS and each.choices else each
            for key, each in space.items()
        }
        # The defaults of these follow the hardware, and trials must stay comparable.
        pinned, facts = ["effort", "batch_size"], Split.open(base.data, "train").facts
        if stored and stored["format_version"] == 1:
            added = added_since(stored)
            if facts.side > SMALL_SIDE:
                added |= {key: value for key, value in _FORMAT_1_WEIGHTS.items() if stored.get(key, "") is None}
            pinned += added
            stored |= added
        base = filled_from(stored or base.resolved(facts, on_gpu=gpus() > 0).model_dump(), base, pinned)
        wanted = decisive(base) | {"edit_price": options.edit_price}
        dimensions = {"space": {key: dimension.model_dump() for key, dimension in space.items()}}
        if stored:
            changes = claims.differences(stored, wanted) + claims.other_contents(stored, dimensions)
            claims.SWEEP.refuse(out, changes + inputs.changes_since(stored, stored.get("probe")))
        else:
            claims.SWEEP.write(out, wanted | dimensions | inputs.fingerprints | {"probe": inputs.probe})
        return Sweep(base, space, options)

    @property
    def out(self) -> Location:
        return Location.of(self.base.out)

    def folder(self, number: int) -> Location:
        return self.out / f"trials/{number:03}"

    def settings(self, trial: Trial) -> RunSettings:
        return build_settings(self.base.model_dump(), trial["values"], {"out": str(self.folder(trial["trial"]))})

    def prepared(self, trial: Trial) -> RunSettings:
        """A trial holds its GPU by now, so it does not check again a classifier that `claim` has checked."""
        varied = any(key.startswith(("data", "classifier")) for key in trial["values"])
        return prepare(self.settings(trial), classifier_checked=not varied)

    def records(self) -> list[Trial]:
        names = (name.removesuffix(".json") for name in (self.out / "records").files())
        return [self.recorded(int(name)) for name in names if name.isdecimal()]

    def free_number(self, taken: Container[int]) -> int:
        """A trial whose record was deleted keeps its folder. Only the first, which has no values, can use it."""
        return next(n for n in itertools.count() if n not in taken and not (n and self.folder(n).exists()))

    def recorded(self, number: int) -> Trial:
        file, fix = self.out / f"records/{number:04}.json", "Delete it, and the same command runs a trial in its place."
        trial = read_record(file, fix, ("trial", "values", "status", "rungs"))
        for key, value in trial["values"].items():  # A record must not name code that the command does not.
            if key not in self.space or (key in _PATHS and value not in (self.space[key].choices or ())):
                raise DamagedFileError(file, fix)
        return trial

    def record(self, trial: Trial) -> None:
        write_record(self.out / f"records/{trial['trial']:04}.json", trial, indent=None)

    def _bench(self, settings: RunSettings, world: World) -> Workbench:
        """Trials share twins, unless the sweep varies what twins imitate or how long they train."""
        values = flatten(settings.model_dump())
        varied = [
            values[key] for key in sorted(self.space) if key.startswith(("data", "classifier", "twin_", "effort"))
        ]
        name = hashlib.sha256(json.dumps(varied).encode()).hexdigest()[:8]
        return Workbench(settings, world, shared=self.out / "shared" / name)

    def _examiner(self, bench: Workbench) -> Examiner:
        alone = copy.copy(bench)
        alone.world = bench.world.alone()
        return Examiner(alone, bench.loader("val"), twin_seed=SWEEP_TWIN_SEED)

    def share(self, world: World) -> None:
        """Make what a generator's trials have in common, before several of them would each make it."""
        bench = self._bench(self.base.resolved(Split.open(self.base.data, "train").facts), world)
        bench.settings = bench.settings.but(out=str(bench.shared))
        bench.supply_gradient()
        if bench.settings.first_stage():
            pretrained_autoencoder(bench)
        bench.survey  # noqa: B018 (made on first use)
        if world.leads and bench.classifier:
            self._examiner(bench).twins  # noqa: B018

    def run(self, settings: RunSettings, rungs: Sequence[int], world: World) -> Scores | None:
        """Train a trial. The leader emits its validation scores at each of `rungs`, and returns those at the end."""
        torch.compiler.reset()  # A process is reused, and torch stops compiling a function after eight versions.
        bench = self._bench(settings, world)
        for percent in rungs:
            method = train(bench, percent / 100)
            if world.leads:
                console.emit(Rung("", percent=percent, scores=self._scores(bench, method)))
        method = train(bench)
        return self._scores(bench, method) if world.leads else None

    def _scores(self, bench: Workbench, method: Method) -> Scores:
        if not isinstance(method, Generator):
            if not (measured := measure(bench, method, "val")):
                raise UserError(f"The validation split of data={bench.settings.data} has no labels to rank trials by.")
            name, value = next(iter(measured.items()))
            return {"score": value if name == "accuracy" else -value}
        scores = self._examiner(bench).quick_scores(method)
        scores["score"] = scores["confirmed_flip_rate"] - self.options.edit_price * scores["mean_edit"]
        return {key: scores[key] for key in _SHOWN}

    def crown(self, trial: Trial, world: World) -> Scores:
        """On one worker, finish the winner as a run: on the test split, with twins that did not choose it."""
        bench = self._bench(self.prepared(trial), world)
        method = train(bench)
        bench.shared = self.folder(trial["trial"])
        return finish(bench, method)

    def summarise(self) -> Trial | None:
        """Write `trials.csv`, and for the best finished trial, which is returned, `best.yaml` and the plot."""
        trials = sorted(self.records(), key=lambda t: (t["status"] != "finished", -t.get("score", -1e9), t["trial"]))
        resolved = self.base.resolved(Split.open(self.base.data, "train").facts).model_dump()
        text = io.StringIO()
        columns = ["trial", "status", "percent", *_SHOWN, *self.space, "problem"]
        table = csv.DictWriter(text, columns, extrasaction="ignore")
        table.writeheader()
        for trial in trials:
            row = flatten(resolved) | trial["values"] | trial
            table.writerow({key: as_text(value) if isinstance(value, str) else value for key, value in row.items()})
        (self.out / "trials.csv").write(text.getvalue())
        if not trials or trials[0]["status"] != "finished":
            return None
        best = trials[0]
        (self.out / "best.yaml").write(to_yaml(self.settings(best).but(out=str(self.out / "best"))))
        if "mean_edit" in best:
            (self.out / "trials.png").write(sweep_plot([t for t in trials if "mean_edit" in t], best["trial"]))
        return best
