import pickle

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cfx_dist.config.base import parse_overrides
from cfx_dist.config.recipes import (
    describe_recipe,
    load_settings,
    packaged,
    read_recipe,
    read_yaml,
    restore_settings,
    to_yaml,
)
from cfx_dist.config.registry import settings_class
from cfx_dist.config.run import DataInfo, RunSettings
from cfx_dist.errors import UserError
from cfx_dist.storage.location import Location

NEEDED = {"data": "d", "out": "o", "classifier": "c"}


def joint(*arguments):
    return load_settings("joint", NEEDED | parse_overrides(arguments))


def test_overrides_are_read_as_their_settings_type():
    settings = joint("steps=010", "learning_rate=3e-4", "out=007", "widths=8,16", "classifier.mean=0.5", "augment=no")
    assert (settings.steps, settings.learning_rate, settings.out, settings.widths) == (10, 3e-4, "007", [8, 16])
    assert (settings.classifier.path, settings.classifier.mean, settings.augment) == ("c", [0.5], False)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("stepz=3", "Unknown setting 'stepz'. Did you mean 'steps'?"),
        ("classifier.men=3", "Did you mean 'classifier.mean'?"),
        ("steps=-1", "steps='-1': Input should be greater than 0"),
        ("learning_rate=nan", "learning_rate='nan'"),
        ("steps", "key=value"),
        ("method=jiont", "Did you mean 'joint'?"),
    ],
)
def test_a_mistake_names_its_key(argument, message):
    with pytest.raises(UserError) as caught:
        joint(argument)
    assert message in str(caught.value)


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(lambda text: text not in ("null", "~")))
def test_stored_settings_read_back_the_same(tmp_path_factory, text):
    settings = load_settings("joint", NEEDED | {"out": text, "classifier.names": [text]}).resolve(
        DataInfo((64, 64, 1), 9)
    )
    file = tmp_path_factory.getbasetemp() / "stored.yaml"
    file.write_text(to_yaml(settings), encoding="utf-8")
    assert restore_settings(read_yaml(Location.of(file)), {}) == settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes("method: joint\r\nclassifier:\r\n  path: c\r\nsteps: 7\r\n".encode(encoding))
    assert load_settings(tmp_path / "r.yaml", {"data": "d", "out": "o"}) == joint("steps=7")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * 200_000, "too large"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than"),
        ("a: &x [1]\nb: *x", "alias"),
        ("steps: 1\nsteps: 2", "set twice"),
        ("- joint", "key: value"),
        ("a: [", "not valid YAML"),
    ],
    ids=lambda value: value[:12],
)
def test_a_recipe_past_the_limits_is_refused(tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "r.yaml", {})


def test_default_steps_and_batch_grow_by_the_stated_rule():
    def sizes(count, *arguments):
        settings = joint(*arguments).resolve(DataInfo((64, 64, 1), count))
        return settings.steps, settings.batch_size

    assert sizes(5000) == sizes(5000, "workers=2") == (1000, 32)
    assert sizes(64_000) == (6000, 32)
    assert sizes(64_000, "workers=8") == (1500, 128)
    assert sizes(64_000, "steps=5", "batch_size=6") == (5, 6)


@pytest.mark.parametrize("recipe", packaged())
def test_a_printed_recipe_is_the_same_recipe(recipe, tmp_path):
    text = describe_recipe(recipe)
    (tmp_path / "r.yaml").write_text(text, encoding="utf-8")
    needed = {line.split()[1].rstrip(":"): "x" for line in text.splitlines() if line.endswith("(required)")}
    assert load_settings(tmp_path / "r.yaml", needed) == load_settings(recipe, needed)
    assert "seed" in yaml.safe_load(text)


@pytest.mark.parametrize("recipe", packaged())
def test_resolved_settings_leave_no_size_open_and_both_kinds_reach_a_worker(recipe):
    kind = settings_class(read_recipe(recipe)["method"])
    given = load_settings(
        recipe, {key: value for key, value in (NEEDED | {"audit": "a"}).items() if key in kind.model_fields}
    )
    resolved = given.resolve(DataInfo((400,) if recipe == "vector-cae" else (64, 64, 1), 1000))
    assert type(resolved) is kind and not isinstance(given, RunSettings)
    assert [pickle.loads(pickle.dumps(each)) for each in (given, resolved)] == [given, resolved]
    with pytest.raises(UserError, match="steps"):
        resolved.replace(steps=None)


def test_every_path_is_changed_together_and_none_is_passed_on():
    settings = load_settings(
        "image-residual", NEEDED | dict.fromkeys(["autoencoder", "lpips_weights", "classifier.weights"], "p")
    )
    moved = settings.with_paths(lambda path: f"/secret/{path}").resolve(DataInfo((64, 64, 1), 9))
    assert str(moved.model_dump()).count("/secret/") == len(moved.paths()) == 6
    assert "/secret/" not in str(moved.without_paths())
