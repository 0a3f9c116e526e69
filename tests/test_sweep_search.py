"""Search spaces, and what Optuna and ASHA remember when a sweep resumes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from cfx_dist.config.recipes import load_settings
from cfx_dist.config.sweep import SweepSettings, load_space
from cfx_dist.distributed.ray_tune import SweepScheduler, SweepSearcher
from cfx_dist.errors import UserError
from cfx_dist.runs.sweep import Sweep

PACKAGED = sorted(file.stem for file in (Path(__file__).parent.parent / "tune_spaces").glob("*.yaml"))


@pytest.fixture
def sweep(shards, tmp_path):
    def make(space, recipe="joint"):
        (tmp_path / "space.yaml").write_text(space)
        base = load_settings(recipe, {"data": shards, "classifier": "c", "out": tmp_path / "sweep"})
        name = space if space in PACKAGED else str(tmp_path / "space.yaml")
        return Sweep(base, load_space(name, base), SweepSettings(trials=40))

    return make


def play(searcher, count, score=lambda values: 0.0):
    for name in map(str, range(count)):
        values = searcher.trials[searcher.suggest(name)["number"]]["values"]
        scores = {"score": score(values)}
        searcher.on_trial_complete(name, {"done": True, "percent": 100, "scores": json.dumps(scores), **scores})
        yield values


@pytest.mark.parametrize("recipe", ["joint", "image-residual"])
@pytest.mark.parametrize("name", PACKAGED)
def test_packaged_spaces_give_valid_settings_after_the_defaults(sweep, name, recipe):
    own = sweep(name, recipe)
    first, second = play(SweepSearcher(own), 2)
    assert first == {} and set(second) == set(own.space)
    assert own.settings(own.recorded(1)) != own.settings(own.recorded(0) | {"trial": 1})


def test_any_key_can_be_searched(sweep):
    own = sweep("classifier.size: {low: 32, high: 64}\nwidths: [[8, 16]]\naugment: [false]\nsteps: {low: 5, high: 9}")
    list(play(SweepSearcher(own), 2))
    drawn = own.settings(own.recorded(1))
    assert 32 <= drawn.classifier.size[0] <= 64 and 5 <= drawn.steps <= 9
    assert drawn.widths == [8, 16] and drawn.augment is False


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("gate_wieght: [1]", "Did you mean 'gate_weight'"),
        ("gate_weight: {low: 2, high: 1}", "`low` below a `high`"),
        ("gate_weight: {low: -1, high: 1}", "greater than or equal to 0"),
        ("trunk_width: {low: 16, high: 64}", "multiple of 8"),
        ("workers: [1, 2]", "same for every trial"),
        ("{}", "varies nothing"),
    ],
)
def test_a_mistake_in_a_space_is_named(sweep, space, message):
    with pytest.raises(UserError, match=message):
        sweep(space)


def test_a_resumed_search_repeats_no_trial_and_learns_from_the_earlier_ones(sweep):
    own = sweep("gate_weight: {low: 0, high: 10}")

    def score(values):
        return -abs(values.get("gate_weight", 0) - 7)

    earlier = list(play(SweepSearcher(own), 25, score))
    SweepSearcher(own).suggest("interrupted")
    interrupted, resumed = own.recorded(25), SweepSearcher(own)
    assert resumed.remaining == 15
    later = list(play(resumed, 9, score))
    assert later[0] == interrupted["values"] and not any(values in earlier for values in later)
    assert sorted(map(score, later))[4] > -1  # Blind draws miss by 2.5 in the median.


@pytest.mark.parametrize(("number", "score", "decision"), [(3, 0.1, "STOP"), (3, 0.9, "CONTINUE"), (0, 0, "CONTINUE")])
def test_a_resumed_sweep_stops_trials_that_trail_earlier_ones_but_never_the_defaults(number, score, decision):
    scheduler = SweepScheduler([{"trial": n, "rungs": {"45": 0.4 * n}} for n in (1, 2)])
    trial = SimpleNamespace(trial_id="new", config={"number": number})
    assert scheduler.on_trial_result(None, trial, {"percent": 45, "score": score}) == decision
