"""Folders, arrays and tars, and how any of them is split."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pack_support import contents, dicom, flat, packed, put, tarred

from cfx_dist.config.pack import PackSettings
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog, make_rows
from cfx_dist.packing.splitting import assign_splits

SPLIT_OF = ["Train"] * 28 + ["validation"] * 6 + ["test"] * 6


@pytest.mark.parametrize(
    "layout", ["{kind}/{n}", "{split}/{kind}/{n}", "{kind}/{split}/{n}", "set/{split}/{kind}/x/{n}"]
)
def test_folders_give_classes_and_splits(tmp_path, layout):
    names = [layout.format(kind=["NORMAL", "COVID"][n % 2], split=SPLIT_OF[n], n=n // 2) for n in range(40)]
    manifest = packed(put(tmp_path / "in", {f"{name}.png": flat(n) for n, name in enumerate(names)}), tmp_path / "out")
    found = contents(tmp_path / "out")
    assert (manifest.labels[0].kind, manifest.labels[0].classes) == ("binary", ["NORMAL", "COVID"])
    assert found["label:label"].tolist() == [0, 1] * 20
    assert "split" not in layout or found["split"].tolist() == ["train"] * 28 + ["val"] * 6 + ["test"] * 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("patient{who}/study{n}/view.png", {}),
        ("Doe {who}/{n}.png", {}),
        ("{kind}/Doe {who}/{n}.png", {}),
        ("{who}_{n}.png", {"patient_pattern": r"^(\d+)_"}),
        ("{n}.dcm", {}),
    ],
)
def test_patients_are_found_without_a_table(tmp_path, name, options):
    def image(n):
        return dicom(np.full((8, 8), n, np.uint8), PatientID=f"Doe{n // 3}") if name.endswith("dcm") else flat(n)

    source = put(tmp_path / "in", {name.format(who=n // 3, kind="ab"[n % 2], n=n): image(n) for n in range(75)})
    manifest = packed(source, tmp_path / "out", **options)
    found = contents(tmp_path / "out")
    assert (found.groupby(found["shade"] // 3)["split"].nunique() == 1).all()
    assert len(manifest.labels) == ("kind" in name)
    assert "Doe" in name or not any(b"Doe" in file.read_bytes() for file in (tmp_path / "out").iterdir())


def split_up(patients, splits="", strata=None):
    rows = make_rows(map(str, range(len(patients))), 0, [str(patient) for patient in patients], splits)
    catalog = Catalog(None, rows, pd.DataFrame(index=rows.index), [])
    assign_splits(catalog, np.zeros(len(rows), int) if strata is None else strata, PackSettings())
    return catalog.rows


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["", "train", "val", "test"])), max_size=80))
def test_no_patient_is_in_two_splits_and_no_split_is_empty(images):
    patients, splits = zip(*images, (31, "train"), (32, "train"), (33, "train"), strict=True)
    rows = split_up(patients, list(splits))
    assert (rows.groupby("patient")["split"].nunique() == 1).all()
    assert set(rows["split"]) == {"train", "val", "test"}


def test_a_tiny_validation_split_is_topped_up_and_the_test_split_left_alone():
    splits = np.array(["train"] * 890 + ["val"] * 10 + ["test"] * 100)
    rows = split_up(np.arange(1000) // 2, splits)
    assert rows["split"].value_counts().to_dict() == {"train": 800, "val": 100, "test": 100}
    assert (rows["split"][890:] == splits[890:]).all()


def test_a_rare_finding_reaches_every_split():
    rare = np.arange(1000) % 50 == 0
    rows = split_up(np.arange(1000), strata=rare.astype(int))
    assert rows["split"][rare].value_counts().to_dict() == {"train": 16, "val": 2, "test": 2}


SHADES = np.arange(30, dtype=np.uint8)[:, None, None] * np.ones((12, 10), np.uint8) * 8
ARRAYS = {
    "bytes": SHADES,
    "floats": SHADES / 255,
    "channels first": SHADES[:, None].repeat(3, axis=1),
    "12 bits": (SHADES * (4095 / 255)).round().astype(np.uint16)[..., None],
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_keep_their_size_their_values_and_their_test_split(tmp_path, form):
    x, y = ARRAYS[form], np.arange(30) % 3
    np.savez(tmp_path / "a.npz", x_train=x[:24], y_train=y[:24], test_images=x[24:], test_labels=y[24:])
    manifest = packed(tmp_path / "a.npz", tmp_path / "out", size=None)
    found = contents(tmp_path / "out")
    assert manifest.shape == [12, 10, 1] and manifest.labels[0].classes == ["0", "1", "2"]
    assert np.array_equal(np.stack(found["values"]), SHADES) and np.array_equal(found["label:label"], y)
    assert found.index[found["split"] == "test"].tolist() == list(range(24, 30))


@pytest.mark.parametrize(
    ("y", "kind", "values"),
    [
        (np.arange(20) / 4, "value", np.arange(20) / 4),
        (np.eye(4)[np.arange(20) % 4], "classes", np.arange(20) % 4),
        (np.array(["sick", "healthy"] * 10), "binary", [1, 0] * 10),
    ],
)
def test_vectors_are_stored_exactly_with_any_kind_of_label(tmp_path, y, kind, values):
    x = np.arange(100, dtype=np.float32).reshape(20, 5) - 3.3
    np.savez(tmp_path / "a.npz", x=x, y=y)
    manifest = packed(tmp_path / "a.npz", tmp_path / "out")
    found = contents(tmp_path / "out")
    assert (manifest.shape, manifest.extension, manifest.labels[0].kind) == ([5], "npy", kind)
    assert np.array_equal(np.stack(found["values"]), x) and np.array_equal(found["label:label"], values)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pixels": SHADES}, "Name its arrays x and y"),
        ({"x": SHADES, "y": np.zeros(3)}, "one row for each sample"),
        ({"x": np.array([{}, {}, {}])}, "Save plain arrays"),
        ({"x": np.full((9, 2), np.nan)}, "not finite"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        packed(tmp_path / "a.npz", tmp_path / "out")


def test_webdataset_tars_bring_labels_patients_and_splits(tmp_path):
    def shard(numbers):
        members = {}
        for n in numbers:
            fields = json.dumps({"patient_id": n // 2, "scores": {"size": n / 2}}).encode()
            members |= {f"./{n}.png": flat(n), f"./{n}.cls": b"%d" % (n % 3), f"./{n}.json": fields, f"./{n}.pkl": b"?"}
        return tarred(members)

    source = put(tmp_path / "in", {"train-0.tar": shard(range(30)), "test-0.tar": shard(range(30, 40))})
    manifest = packed(source, tmp_path / "out", labels="label,scores.size")
    found = contents(tmp_path / "out")
    assert manifest.finding == "label" and found["label:label"].tolist() == [n % 3 for n in range(40)]
    assert found["label:scores.size"].tolist() == [n / 2 for n in range(40)]
    assert (found["split"] == "test").tolist() == [n >= 30 for n in range(40)]
    assert (found.groupby(found["shade"] // 2)["split"].nunique() == 1).all()


def test_names_in_a_tar_lead_nowhere_outside_the_output(tmp_path):
    names = ["../../up.png", f"{tmp_path}/absolute.png", "..\\back.png", "long" * 60 + ".png"]
    put(tmp_path, {"a.tar": tarred({name: flat(n) for n, name in enumerate(names)})})
    packed(tmp_path / "a.tar", tmp_path / "deep/out")
    assert {file.parent for file in tmp_path.rglob("*.*")} == {tmp_path, tmp_path / "deep/out"}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.tar", "deep"]
    stored = contents(tmp_path / "deep/out")["name"]
    assert len(stored) == 4 and all(name.startswith("a.tar/") and ".." not in name for name in stored)


@pytest.mark.parametrize(
    ("tar", "message"),
    [
        (tarred({"0.png": flat(0), "0.mask.png": flat(1)}), "two images of one sample"),
        (tarred({"0.png": flat(0), "labels.csv": b"path"}), "Unpack it"),
        (tarred({"0.png": flat(0) * 40})[:1500], "Copy or make it again"),
    ],
    ids=["two images", "a table", "cut short"],
)
def test_a_tar_that_would_be_misread_is_refused(tmp_path, tar, message):
    with pytest.raises(UserError, match=message):
        packed(put(tmp_path, {"a.tar": tar}) / "a.tar", tmp_path / "out")
