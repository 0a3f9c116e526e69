"""A run's folder: a repeated command resumes in it or restores it, and any other command is turned away."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cfx_dist import claims
from cfx_dist.checksums import CHECKSUMS, differing, read_checksums, read_record, write_checksums
from cfx_dist.classifiers.probes import PROBES, Probe, is_same_classifier
from cfx_dist.classifiers.stored import CLASSIFIER_COPY
from cfx_dist.config.recipes import build_settings, flatten, method_settings, read_yaml, to_yaml
from cfx_dist.config.run import DataFacts, GeneratorSettings, RunSettings
from cfx_dist.config.slides import SearchSettings
from cfx_dist.data.tensors import MODEL, RETRAIN, is_whole
from cfx_dist.errors import DamagedFileError, UserError
from cfx_dist.inference.explainer import ONNX, SEARCH
from cfx_dist.storage import Location
from cfx_dist.training.tracking import METRICS

CONFIG, SCORES, REPORT = "config.yaml", "scores.json", "report.html"
# What format 1 did, in the settings that it lacks.
_FORMAT_1 = {
    "effort": "high",
    "twin_size": 0,
    "detail_bands": 0,
    "consistency_margin": 12.0,
    "consistency_share": 1.0,
    "clipping_weight": 0.0,
    "clipping_limit": 1.0,
    "classifier.channel_order": "rgb",
}


@dataclass(frozen=True)
class Inputs:
    """What identifies the contents of a run's data and models."""

    fingerprints: dict[str, str]
    probe: Probe | None = None

    def changes_since(self, fingerprints: Mapping[str, Any], probe: Probe | None) -> list[str]:
        ours = {key: self.fingerprints.get(key) for key in ("data", "classifier", "autoencoder")}
        return claims.other_contents(fingerprints, ours) or (
            [] if is_same_classifier(probe, self.probe) else ["classifier (other predictions)"]
        )

    def has_the_classifier_of(self, other: "Inputs") -> bool:
        """The two may be of different data, so their real images are left out."""
        probes = (each.probe and each.probe[:PROBES] for each in (self, other))
        return self.fingerprints["classifier"] == other.fingerprints["classifier"] and is_same_classifier(*probes)


def added_since(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a run's or a sweep's `stored` settings imply, if they are of format 1."""
    keys = method_settings(stored).dotted_keys()
    return {} if "effort" in stored else {key: value for key, value in _FORMAT_1.items() if key in keys}


def decisive(settings: RunSettings) -> dict[str, Any]:
    """The settings that may not change on a resume, by their dotted keys."""
    return {key: value for key, value in flatten(settings.model_dump()).items() if key not in settings.OPERATIONAL}


def filled_from(stored: Mapping[str, Any], settings: RunSettings, keys: list[str]) -> RunSettings:
    """`settings` with the `stored` values for those of `keys` that it leaves open."""
    values = flatten(settings.model_dump())
    return build_settings(values, {key: stored.get(key) for key in keys if values.get(key, "") is None})


def stored_record(run: Location) -> dict[str, Any]:
    if not (run / claims.RUN.file).exists():
        raise UserError(f"{run} has no {claims.RUN.file}, so it is not a run. Give the `out` of a `cfx train`.")
    return claims.RUN.read(run)


def stored_inputs(run: Location) -> Inputs:
    record = stored_record(run)
    return Inputs(record["fingerprints"], record.get("probe"))


def stored_settings(run: Location) -> RunSettings:
    """From `config.yaml`, in which the paths may be corrected by hand. The record has the rest, to check it by."""
    recorded = stored_record(run).get("settings")
    with suppress(UserError):
        stored = read_yaml(run / CONFIG)
        settings = build_settings(added_since(stored), stored, {"out": str(run)})
        if recorded is None or not claims.differences(recorded, decisive(settings)):
            return settings
    raise DamagedFileError(run / CONFIG, RETRAIN if recorded else "Restore it from a copy, or train into a new folder.")


def stored_scores(run: Location) -> dict[str, Any] | None:
    file, listed = run / SCORES, (read_checksums(run) or {}).get(SCORES)
    if listed and not file.has_sha256(listed):
        raise DamagedFileError(file, RETRAIN)
    return read_record(file, RETRAIN) if file.exists() else None


def _results(settings: RunSettings) -> list[str]:
    exported = SEARCH if isinstance(settings, SearchSettings) else ONNX
    return [MODEL, *([exported, REPORT] if isinstance(settings, GeneratorSettings) else []), SCORES]


def store_scores(run: Location, scores: Mapping[str, Any]) -> None:
    (run / CHECKSUMS).delete()  # which is for earlier ones
    (run / SCORES).write(json.dumps(scores, indent=1))


def mark_finished(run: Location, settings: RunSettings) -> None:
    write_checksums(run, [name for name in (CLASSIFIER_COPY, METRICS, *_results(settings)) if (run / name).exists()])


def finished_scores(run: Location, settings: RunSettings) -> dict[str, Any] | None:
    """The scores of a run whose results are all there and whole."""
    names, listed = _results(settings), read_checksums(run)
    if not all((run / name).exists() for name in names):
        return None
    if listed is not None:
        names += [name for name in (CLASSIFIER_COPY, METRICS) if name in listed]
        return None if differing(run, {name: listed.get(name) for name in names}) else stored_scores(run)
    if "settings" in stored_record(run) or not all(is_whole(run / name) for name in (MODEL, SEARCH) if name in names):
        return None
    with suppress(UserError):  # Earlier releases listed no checksums, so their files can only be opened.
        if ONNX in names:
            from cfx_dist.inference.onnx_engine import read_model

            read_model((run / ONNX).read(), ONNX)
        return stored_scores(run)
    return None


def claim(settings: RunSettings, facts: DataFacts, inputs: Inputs, gpus: Callable[[], float]) -> RunSettings:
    """Resolved settings for a new or resumed run in `settings.out`.

    `gpus` gives a worker's GPUs. It may start a node to try one, so it is called last, and only for a new run.
    """
    out = Location.of(settings.out)
    if (record := claims.RUN.earlier(out)) is None:
        resolved = settings.resolved(facts, on_gpu=gpus() > 0)
        claims.RUN.write(
            out, {"settings": decisive(resolved), "fingerprints": inputs.fingerprints, "probe": inputs.probe}
        )
        (out / CONFIG).write(to_yaml(resolved))
        return resolved

    stored = record.get("settings") or decisive(stored_settings(out))
    claims.RUN.refuse(out, claims.differences(stored, {"method": settings.method}))
    resolved = filled_from(stored, settings, [*_FORMAT_1, *settings.defaults(facts)])
    changes = inputs.changes_since(record["fingerprints"], record.get("probe"))
    claims.RUN.refuse(out, claims.differences(stored, decisive(resolved)) + changes)
    with suppress(DamagedFileError):
        before = stored_settings(out)
        if getattr(before, "search_seconds", None) != getattr(resolved, "search_seconds", None):
            for name in (SCORES, CHECKSUMS):  # The scores depend on it.
                (out / name).delete()
        if finished_scores(out, resolved):
            return resolved
    (out / CONFIG).write(to_yaml(resolved))
    return resolved
