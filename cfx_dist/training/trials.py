"""The work of a sweep's trials, and their records. Needs no Ray."""

import csv
import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any

from cfx_dist.config.commands import Dimension, SweepSettings
from cfx_dist.config.methods import ImageResidualSettings
from cfx_dist.config.recipes import build_settings, flatten, to_yaml
from cfx_dist.config.run import GeneratorSettings, RunSettings
from cfx_dist.errors import UserError
from cfx_dist.evaluation.figures import sweep_plot
from cfx_dist.evaluation.scores import Scores
from cfx_dist.inference.batch import as_text
from cfx_dist.methods.base import Generator
from cfx_dist.storage import Location
from cfx_dist.training.examiner import Examiner
from cfx_dist.training.folders import FORMAT_VERSION, stored_scores
from cfx_dist.training.preflight import prepare
from cfx_dist.training.run import finish, measure, pretrained_autoencoder, train
from cfx_dist.training.workbench import Workbench
from cfx_dist.training.world import World

SWEEP_TWIN_SEED = 2000  # not the seed of a run's own twins, which score the winner
_SHOWN = ("score", "confirmed_flip_rate", "flip_rate", "mean_edit")

Trial = dict[str, Any]
"""`trial` (its number), `values`, `status` (running, stopped, finished or failed), and its latest scores."""


@dataclass(frozen=True)
class Sweep:
    base: RunSettings
    space: dict[str, Dimension]
    options: SweepSettings

    @property
    def out(self) -> Location:
        return Location.of(self.base.out)

    def claim(self, fingerprints: dict[str, str]) -> None:
        """More trials or more time may be asked for later. Nothing else may change."""
        wanted = {k: v for k, v in flatten(self.base.model_dump()).items() if k not in RunSettings.OPERATIONAL}
        wanted |= {"space": {key: dimension.model_dump() for key, dimension in self.space.items()}, **fingerprints}
        wanted |= {"edit_price": self.options.edit_price, "format_version": FORMAT_VERSION}
        file = self.out / "sweep.json"
        if file.exists():
            stored = json.loads(file.read())
            if changed := [key for key in stored if stored[key] != wanted.get(key)]:
                raise UserError(
                    f"out={self.out} holds a sweep that differs in {', '.join(changed)}. Choose another out."
                )
        elif self.out.files():
            raise UserError(f"out={self.out} holds files that are not a sweep. Choose a new or empty folder.")
        else:
            file.write(json.dumps(wanted, indent=1))

    def settings(self, trial: Trial) -> RunSettings:
        own = {"out": str(self.out / f"trials/{trial['trial']:03}")}
        return build_settings(self.base.model_dump(), trial["values"], own)

    def records(self) -> list[Trial]:
        folder = self.out / "records"
        return [json.loads((folder / name).read()) for name in folder.files()]

    def record(self, trial: Trial) -> None:
        (self.out / f"records/{trial['trial']:04}.json").write(json.dumps(trial))

    def _bench(self, settings: RunSettings, world: World) -> Workbench:
        decisive = settings.model_dump_json(include={"classifier", "twin_steps"})
        moved = settings.data if "data" in self.space else ""
        return Workbench(
            settings, world, shared=self.out / "shared" / hashlib.sha256((decisive + moved).encode()).hexdigest()[:8]
        )

    def _examiner(self, bench: Workbench) -> Examiner:
        bench.world = bench.world.alone()
        return Examiner(bench, bench.loader("val"), twin_seed=SWEEP_TWIN_SEED)

    def share(self, settings: RunSettings, world: World) -> None:
        """Make what the trials have in common, before several of them would each make it."""
        if isinstance(settings, GeneratorSettings):
            bench = self._bench(settings, world)
            bench.supply_gradient()
            if isinstance(settings, ImageResidualSettings):
                pretrained_autoencoder(bench)
            bench.survey  # noqa: B018 (made on first use)
            if world.leads:
                self._examiner(bench).twins  # noqa: B018

    def advance(self, settings: RunSettings, until: float, world: World) -> Scores | None:
        """Train a trial up to the share `until` of its steps, and score it on the validation split."""
        bench = self._bench(settings, world)
        method = train(bench, until)
        if not world.leads:
            return None
        if not isinstance(method, Generator):
            name, value = next(iter(measure(bench, method, "val").items()))
            return {name: value, "score": value if name == "accuracy" else -value}
        scores = self._examiner(bench).quick_scores(method)
        scores["score"] = scores["confirmed_flip_rate"] - self.options.edit_price * scores["mean_edit"]
        return {key: scores[key] for key in _SHOWN}

    def crown(self, settings: RunSettings, world: World) -> Scores | None:
        """Finish the winner as a run of its own: on the test split, with twins that did not choose it."""
        bench = self._bench(settings, world)
        method = train(bench)
        if not world.leads:
            return None
        bench.shared = Location.of(settings.out)
        return stored_scores(bench.shared) or finish(bench, method)

    def prepared(self, trial: Trial) -> RunSettings:
        return prepare(self.settings(trial))

    def summarise(self) -> Trial | None:
        """Write `trials.csv`, and for the best finished trial, which is returned, `best.yaml` and the plot."""
        trials = sorted(self.records(), key=lambda t: (t["status"] != "finished", -t.get("score", -1e9), t["trial"]))
        text = io.StringIO()
        table = csv.DictWriter(
            text, ["trial", "status", "percent", *_SHOWN, *self.space, "problem"], extrasaction="ignore"
        )
        table.writeheader()
        for trial in trials:
            values = {
                key: as_text(value) if isinstance(value, str) else value for key, value in trial["values"].items()
            }
            table.writerow(trial | values | {"problem": as_text(trial.get("problem", ""))})
        (self.out / "trials.csv").write(text.getvalue())
        if not trials or trials[0]["status"] != "finished":
            return None
        best = trials[0]
        (self.out / "best.yaml").write(to_yaml(self.settings(best).but(out=str(self.out / "best"))))
        if "mean_edit" in best:
            (self.out / "trials.png").write(sweep_plot([t for t in trials if "mean_edit" in t], best["trial"]))
        return best
