"""Who owns an output folder: a repeated command resumes in it, and any other command is turned away."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from cfx_dist.config.recipes import build_settings, flatten, method_settings, read_yaml, to_yaml
from cfx_dist.config.run import DataFacts, RunSettings
from cfx_dist.errors import UserError
from cfx_dist.storage import Location

FORMAT_VERSION = 2
CONFIG, INPUTS, SCORES = "config.yaml", "inputs.json", "scores.json"
# What format 1 did, in the settings that it lacks.
_FORMAT_1 = {
    "effort": "high",
    "twin_size": 0,
    "detail_bands": 0,
    "consistency_margin": 12.0,
    "consistency_share": 1.0,
    "clipping_weight": 0.0,
    "clipping_limit": 1.0,
}


def added_since(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a run's or a sweep's `stored` settings imply, if they are of format 1."""
    fields = method_settings(stored).model_fields
    return {} if "effort" in stored else {key: value for key, value in _FORMAT_1.items() if key in fields}


def stored_settings(run: Location) -> RunSettings:
    if not (run / CONFIG).exists():
        raise UserError(f"{run} has no {CONFIG}, so it is not a run. Give the `out` of a `cfx train`.")
    stored = read_yaml(run / CONFIG)
    return build_settings(added_since(stored), stored, {"out": str(run)})


def stored_inputs(run: Location) -> dict[str, str]:
    stored = (run / INPUTS).read_json()
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{run} was written by a newer cfx-dist. Upgrade cfx-dist to use it.")
    return stored["fingerprints"]


def stored_scores(run: Location) -> dict[str, Any] | None:
    """The scores of a finished run. They are the last thing that it writes."""
    return (run / SCORES).read_json() if (run / SCORES).exists() else None


def claim(
    settings: RunSettings, facts: DataFacts, fingerprints: Mapping[str, str], gpus: Callable[[], float]
) -> RunSettings:
    """Resolved settings for a new or resumed run in `settings.out`. `fingerprints` identify the inputs' contents.

    `gpus` gives a worker's GPUs. It may start a node to try one, so it is called last, and only for a new run.
    """
    out = Location.of(settings.out)
    if not (out / CONFIG).exists():
        if set(out.files() if out.is_dir() else [out.name] * out.exists()) - {INPUTS}:
            raise UserError(f"out={out} holds files that are not a run. Choose a new or empty folder.")
        resolved = settings.resolved(facts, on_gpu=gpus() > 0)
        (out / INPUTS).write(json.dumps({"format_version": FORMAT_VERSION, "fingerprints": fingerprints}, indent=1))
    else:
        stored = stored_settings(out)
        changes = [f"method ({stored.method} there)"]
        resolved = settings
        if stored.method == settings.method:
            left_open = [key for key in ("effort", *settings.defaults(facts)) if getattr(settings, key) is None]
            resolved = settings.but(**{key: getattr(stored, key) for key in left_open})
            changes = _changes(stored, resolved)
            there = stored_inputs(out)
            changes += [
                f"{key} (other contents)" for key in there | {**fingerprints} if there.get(key) != fingerprints.get(key)
            ]
        if changes:
            raise UserError(
                f"out={out} holds a run that differs in {', '.join(changes)}. "
                "Repeat its settings to resume it, or choose another out."
            )
        if (out / SCORES).exists():
            return resolved
    (out / CONFIG).write(to_yaml(resolved))
    return resolved


def _changes(stored: RunSettings, wanted: RunSettings) -> list[str]:
    old, new = flatten(stored.model_dump()), flatten(wanted.model_dump())
    differing = [key for key in new if key not in RunSettings.OPERATIONAL and old[key] != new[key]]
    return [f"{key} ({old[key]} there, {new[key]} here)" for key in differing]
