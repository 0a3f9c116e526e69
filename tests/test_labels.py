"""Labels that could be read in two ways, and columns that are no labels. Image number n has the shade n."""

import numpy as np
import pytest
from pack_support import contents, flat, packed, put

from cfx_dist import Explainer
from cfx_dist.errors import UserError

NAN = np.nan


@pytest.fixture
def pack_table(tmp_path):
    """Packs a table whose rows take each column's cells in turn. Returns each stored label's values."""

    def pack(columns, count=12, **options):
        cells = [[f"{n}.png", *(str(column[n % len(column)]) for column in columns.values())] for n in range(count)]
        table = "\n".join("\t".join(row) for row in [["path", *columns], *cells])
        source = put(tmp_path / "in", {f"{n}.png": flat(n) for n in range(min(count, 256))} | {"labels.tsv": table})
        pack.manifest = packed(source, tmp_path / "out", **options)
        found = contents(tmp_path / "out")
        return {label.name: found[f"label:{label.name}"].tolist() for label in pack.manifest.labels}

    return pack


def test_a_tables_own_column_is_not_replaced_by_a_listed_finding(pack_table):
    found = pack_table(
        {"Finding Labels": ["Pneumothorax|Mass"] * 2 + ["No Finding"] * 2, "Pneumothorax": ["NO", "YES"]}
    )
    assert found["Pneumothorax"] == [0, 1] * 6
    assert found["Finding Labels: Pneumothorax"] == found["Mass"] == [1, 1, 0, 0] * 3


@pytest.mark.parametrize(
    "cells",
    [
        ["['mass']", "['effusion', 'mass']", "['mass', 'effusion']", "[]"],
        ["[mass]", "[effusion, mass]", "[mass,effusion]", "[]"],
        *(["mass", f"effusion{mark}mass", f"mass{mark}effusion", "normal"] for mark in ("|", "; ", ", ", " + ")),
    ],
    ids=lambda cells: cells[1],
)
def test_a_list_of_findings_becomes_a_label_for_each(pack_table, cells):
    found = pack_table({"Labels": cells})
    assert (found["effusion"], found["mass"]) == ([0, 1, 1, 0] * 3, [1, 1, 1, 0] * 3)


def test_a_listed_finding_has_its_commonest_spelling(pack_table):
    assert set(pack_table({"Labels": ["Mass.", "mass|e\u0301dema", "mass", "\u00e9dema"]})) == {"mass", "\u00e9dema"}


def test_a_comma_or_a_space_in_a_classs_name_makes_no_list(pack_table):
    assert pack_table({"label": ["no finding", "finding", "Apple, scab", "Apple, rust"]})["label"] == [3, 2, 1, 0] * 3


@pytest.mark.parametrize("options", [{}, {"labels": "Target"}])
def test_an_image_with_a_row_for_each_box_is_packed_once(tmp_path, options):
    rows = [f"{n},{100 + n + 300 * box}.5,{n % 2}" for n in range(12) for box in range(1 + n % 2)]
    files = {f"{n}.png": flat(n) for n in range(12)} | {"boxes.csv": "\n".join(["image,x,Target", *rows])}
    packed(put(tmp_path / "in", files), tmp_path / "out", **options)
    assert contents(tmp_path / "out")["label:Target"].tolist() == [0, 1] * 6


@pytest.mark.parametrize("classes", [["X", "Y"], ["present", "true"]], ids="/".join)
def test_two_classes_are_not_both_read_as_yes(pack_table, classes):
    assert pack_table({"label": classes})["label"] == [0, 1] * 6 and pack_table.manifest.labels[0].classes == classes


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"uncertain": "negative"}, [1, 0, NAN]),
        ({"blank": "negative"}, [1, 0, 0]),
        ({"uncertain": "unknown", "blank": "negative"}, [1, NAN, 0]),
    ],
)
def test_minus_one_beside_blanks_is_asked_about_and_each_answer_holds(pack_table, options, expected):
    with pytest.raises(UserError, match=r"If -1 means no, add --uncertain negative"):
        pack_table({"label": [1, -1, ""]})
    np.testing.assert_array_equal(pack_table({"label": [1, -1, ""]}, **options)["label"], expected * 4)


def test_too_many_classes_do_not_become_a_value(pack_table, tmp_path):
    with pytest.raises(UserError, match="1,001 different whole numbers"):
        pack_table({"label": range(1001)}, 1001, dry_run=True)
    np.savez(tmp_path / "a.npz", x=np.zeros((1001, 2)), y=np.arange(1001))
    with pytest.raises(UserError, match=r"1,001 different whole numbers.*save them as floats"):
        packed(tmp_path / "a.npz", tmp_path / "out")


def test_numbered_classes_are_classes_under_any_usual_name(pack_table):
    pack_table({"class_id": range(12)})
    assert pack_table.manifest.labels[0].kind == "classes"


@pytest.mark.parametrize("cell", ["inf", "1e39"])
def test_an_infinite_label_is_refused(pack_table, tmp_path, cell):
    with pytest.raises(UserError, match="infinite"):
        pack_table({"label": [0.5, cell]})
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 2)), y=[0.5, 1, 2, float(cell)])
    with pytest.raises(UserError, match="infinite"):
        packed(tmp_path / "a.npz", tmp_path / "out")


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "{split}/{split}/{kind}", "{kind}"])
def test_a_class_may_be_called_like_a_split(tmp_path, layout):
    splits = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
    folders = [layout.format(split=split, kind=["bus", "train"][n % 2]) for n, split in enumerate(splits)]
    manifest = packed(put(tmp_path / "in", {f"{f}/{n}.png": flat(n) for n, f in enumerate(folders)}), tmp_path / "out")
    found = contents(tmp_path / "out")
    assert manifest.labels[0].classes == ["bus", "train"] and found["label:label"].tolist() == [0, 1] * 10
    assert "split" not in layout or found["split"].tolist() == splits


def test_a_target_that_is_a_classs_name_means_that_class(cfx, small, tmp_path):
    """The classes are 1, which is dark, and 2."""
    assert cfx("explain", small / "run", small / "images/1/0.png", "--out", tmp_path, "--target", "1")[0] == 0
    row = dict(zip(*(line.split(",") for line in (tmp_path / "results.csv").read_text().splitlines()), strict=True))
    assert row["status"] == "reached" and float(row["after"]) < 0.5
    with pytest.raises(UserError, match="may be a class or a probability"):
        Explainer(small / "run").explain(np.zeros((1, 16, 16), np.uint8), target=1)


PEOPLE = {
    "Nachname": ["Okafor", "Lindqvist", "Marchetti"],
    "kin": ["Okafor", "Lindqvist"],
    "contact": [7700900123, 7700900456, 7700900789],
    "area": ["AB1 2CD", "EF3 4GH"],
    "seen": ["1980-02-01", "1975-12-24"],
    "age": range(30, 42),
}


def test_only_what_is_plainly_a_label_is_stored_unasked(pack_table, tmp_path):
    labels = {"effusion": ["yes", "no"], "state": ["normal", "sick"], "level": [0, 1, 2], "diagnosis": ["a", "b", "c"]}
    assert set(pack_table(PEOPLE | labels)) == set(labels)
    assert not any(b"Okafor" in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["Nachname", "contact", "seen"])
def test_a_personal_column_is_not_stored_even_if_it_is_the_only_one(pack_table, name):
    assert pack_table({name: PEOPLE[name]}) == {}


def test_any_column_is_stored_when_it_is_asked_for(pack_table):
    assert pack_table(PEOPLE, labels="age") == {"age": list(range(30, 42))}


@pytest.mark.parametrize("name", ["patient_num", "PatientCode", "subj", "lesion_id"])
def test_a_patient_column_of_any_spelling_keeps_its_images_together(pack_table, tmp_path, name):
    assert pack_table({name: [f"A{n // 4}" for n in range(40)]}, 40) == {}
    found = contents(tmp_path / "out")
    assert (found.groupby(found["shade"] // 4)["split"].nunique() == 1).all()


@pytest.mark.parametrize(("name", "cell"), [("slide_id", "{}"), ("Tier", "K{:02}")])
def test_a_column_that_looks_like_groups_is_asked_about(pack_table, name, cell):
    columns = {name: [cell.format(n // 4) for n in range(40)], "label": [0, 1]}
    with pytest.raises(UserError, match=f'--patient-column "{name}"'):
        pack_table(columns, 40)
    assert pack_table(columns, 40, patient_column=name) == {"label": [0, 1] * 20}


def test_patient_ids_in_an_npz_keep_their_images_together(tmp_path, capsys):
    x = np.arange(40, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    np.savez(tmp_path / "a.npz", x=x, patient_id=np.arange(40) // 4, site=np.zeros(40))
    packed(tmp_path / "a.npz", tmp_path / "out")
    found = contents(tmp_path / "out")
    assert (found.groupby(found["shade"] // 4)["split"].nunique() == 1).all()
    assert "Left out the arrays site" in capsys.readouterr().out


def test_a_header_that_is_too_far_down_and_excels_unicode_text_are_named(tmp_path):
    table = "path\tsick\n" + "".join(f"{n}.png\t{n % 2}\n" for n in range(6))
    files = {"low.tsv": "A note\n" * 60 + table, "excel.txt": table.encode("utf-16")}
    source = put(tmp_path / "in", {f"{n}.png": flat(n) for n in range(6)} | files)
    with pytest.raises(UserError, match="in the first 50 lines"):
        packed(source / "low.tsv", tmp_path / "out")
    with pytest.raises(UserError, match="--encoding utf-16"):
        packed(source / "excel.txt", tmp_path / "out")
    assert packed(source / "excel.txt", tmp_path / "out", encoding="utf-16").finding == "sick"
