"""Label tables, public and home-made. Image number n has the shade n, so a test can tell which row it was given."""

import gzip
import unicodedata

import numpy as np
import pytest
from pack_support import contents, flat, packed, put

from cfx_dist.errors import UserError
from cfx_dist.packing.sources.chest_xray import CHEXPERT_FINDINGS

N = np.arange(40)
CODES = ["1.0", "0.0", "-1.0", ""]
SAVINGS = {
    "as published": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";").replace("1.0;", "1,0;"),
    "tabs": lambda text: text.replace(",", "\t"),
    "title and empty rows": lambda text: "Labels, final version\n\n" + text.replace("\n", "\n,,\n\n", 3),
    "upper-case header": lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
    "spaces": lambda text: text.replace(",", " , "),
}


def findings(code):
    return ",".join(code if name == "Pleural Effusion" else "" for name in CHEXPERT_FINDINGS)


def chexpert(folder, save=str):
    lines = [f"Path,Sex,Age,Frontal/Lateral,AP/PA,{','.join(CHEXPERT_FINDINGS)}"]
    for n in N:
        path = f"train/patient{n // 2:05d}/study1/view{n % 2}.jpg"
        view = "Lateral," if n >= 36 else "Frontal,PA" if n >= 32 else "Frontal,AP"
        lines.append(f"CheXpert-v1.0-small/{path},Male,{20 + n},{view},{findings(CODES[n % 4])}")
        put(folder, {path: flat(n)})
    return put(folder, {"train.csv": save("\n".join(lines) + "\n")}) / "train.csv"


def nih(folder, save=str):
    lines = ["Image Index,Finding Labels,Follow-up #,Patient ID,View Position,OriginalImage[Width,Height],"]
    for n in N:
        name, found = f"{n // 2:08d}_{n % 2:03d}.png", ["Mass|Effusion", "No Finding", "Mass", "No Finding"][n % 4]
        lines.append(f"{name},{found},{n % 2},{n // 2},{'AP' if n < 32 else 'PA'},2500,2048,")
        put(folder, {f"images_{n % 3:03d}/images/{name}": flat(n)})
    boxes = "Image Index,Finding Label,Bbox [x,y,w,h]\n00000000_000.png,Mass,1,2,3,4\n"
    return put(folder, {"Data_Entry_2017.csv": save("\n".join(lines)), "BBox_List_2017.csv": boxes})


def mimic(folder, save=str):
    studies, images = (
        [f"subject_id,study_id,{','.join(CHEXPERT_FINDINGS)}"],
        ["dicom_id,subject_id,study_id,ViewPosition"],
    )
    for n in N:
        subject, study = 10000000 + n // 2, 50000000 + n
        studies.append(f"{subject},{study},{findings(CODES[n % 4])}")
        images.append(f"a{n}-b,{subject},{study},{'AP' if n < 32 else 'LATERAL'}")
        put(folder, {f"files/p10/p{subject}/s{study}/a{n}-b.jpg": flat(n)})
    tables = {"chexpert": studies, "metadata": images}
    return put(folder, {f"mimic-{k}.csv.gz": gzip.compress(save("\n".join(v)).encode()) for k, v in tables.items()})


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("make", "where", "finding", "expected"),
    [
        (chexpert, ["Frontal/Lateral=Frontal", "AP/PA=AP"], "pleural effusion", [1, 0, np.nan, 0]),
        (nih, ["View Position=AP"], "Effusion", [1, 0, 0, 0]),
        (mimic, ["ViewPosition=AP"], "Pleural Effusion", [1, 0, np.nan, 0]),
    ],
)
def test_a_public_table_packs_to_the_right_labels_and_patients(tmp_path, make, where, finding, expected, saving):
    manifest = packed(make(tmp_path / "in", SAVINGS[saving]), tmp_path / "out", where=where, finding=finding)
    found = contents(tmp_path / "out")
    assert found["shade"].tolist() == list(range(32))
    np.testing.assert_array_equal(found[f"label:{manifest.finding}"], expected * 8)
    assert len(manifest.labels) == (3 if make is nih else 14)
    assert (found.groupby(found["shade"] // 2)["split"].nunique() == 1).all()
    assert found["split"].value_counts().to_dict() == {"train": 28, "val": 2, "test": 2}


@pytest.mark.parametrize(
    ("options", "expected", "said"),
    [
        ({}, [1, 0, np.nan, 0], "10 uncertain labels as unknown"),
        ({"uncertain": "positive", "blank": "unknown"}, [1, 0, 1, np.nan], "10 uncertain labels as positive"),
        ({"uncertain": "drop", "blank": "drop"}, [1, 0], "Dropped 10 of 40: 'Pleural Effusion' is blank"),
    ],
)
def test_uncertain_and_blank_labels_meet_their_stated_fate(tmp_path, capsys, options, expected, said):
    packed(chexpert(tmp_path / "in"), tmp_path / "out", finding="Pleural Effusion", **options)
    np.testing.assert_array_equal(contents(tmp_path / "out")["label:Pleural Effusion"], expected * 10)
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("given", ["mimic-chexpert.csv.gz", "mimic-metadata.csv.gz"])
def test_mimic_keeps_its_official_splits_from_either_table(tmp_path, given):
    splits = ["train"] * 28 + ["validate"] * 6 + ["test"] * 6
    rows = [f"a{n}-b,{50000000 + n},{10000000 + n // 2},{splits[n]}" for n in N]
    put(mimic(tmp_path / "in"), {"mimic-split.csv": "\n".join(["dicom_id,study_id,subject_id,split", *rows])})
    packed(tmp_path / "in" / given, tmp_path / "out")
    found = contents(tmp_path / "out")
    assert found["split"].tolist() == [split.replace("validate", "val") for split in splits]
    assert found["label:Pleural Effusion"].sum() == 10


def own(tmp_path, header, row, name=lambda n: f"scans/{n}.png"):
    table = "\n".join([header, *map(row, range(12))])
    return put(tmp_path / "in", {name(n): flat(n) for n in range(12)} | {"labels.csv": table})


@pytest.mark.parametrize(
    "path",
    [
        "scans/é {}.png",
        "scans\\é {}.png",
        "./scans/É {}.PNG",
        "C:\\Users\\me\\scans\\é {}.png",
        "é {}",
        "{root}/scans/é {}.png",
    ],
)
def test_paths_are_found_however_they_were_written(tmp_path, path):
    on_a_mac = unicodedata.normalize("NFD", "scans/é {}.png").format
    source = own(tmp_path, "File,sick", lambda n: f"{path.format(n, root=tmp_path / 'in')},{n % 2}", on_a_mac)
    packed(source, tmp_path / "out")
    found = contents(tmp_path / "out")
    assert found["label:sick"].tolist() == [0, 1] * 6 and found["name"][3] == on_a_mac(3)


def test_rows_of_units_and_totals_are_not_images(tmp_path):
    source = own(tmp_path, "path,weight\n,kg", lambda n: f"scans/{n}.png,{n}.5" + "\nTotal,72" * (n == 11))
    packed(source, tmp_path / "out")
    assert contents(tmp_path / "out")["label:weight"].tolist() == [n + 0.5 for n in range(12)]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    source = own(tmp_path, "path,sick", lambda n: f"a/{n}.png,1", lambda n: f"b/{n}.png")
    with pytest.raises(UserError, match="12 of the table's 12 images were not found"):
        packed(source, tmp_path / "out")


def test_missing_images_stop_the_packing_unless_skipped(tmp_path, capsys):
    source = own(tmp_path, "path,sick", lambda n: f"scans/{n}.png,{n % 2}")
    (source / "scans/5.png").unlink()
    with pytest.raises(UserError, match=r"scans/5\.png"):
        packed(source, tmp_path / "out")
    assert packed(source, tmp_path / "out", dry_run=True) is None and not (tmp_path / "out").exists()
    assert "packing would stop" in capsys.readouterr().out
    packed(source, tmp_path / "out", skip_damaged=True)
    assert contents(tmp_path / "out")["shade"].tolist() == [n for n in range(12) if n != 5]


@pytest.mark.parametrize(
    ("cells", "kind", "classes", "values"),
    [
        (["Yes", "no", "TRUE", "n/a"], "binary", ["no x", "x"], [1, 0, 1, np.nan]),
        (["1", "-1", "1", "-1"], "binary", ["no x", "x"], [1, 0, 1, 0]),
        (["+", "-", "+", ""], "binary", ["no x", "x"], [1, 0, 1, np.nan]),
        (["Effusion", "No finding", "effusion ", "Effusion"], "binary", ["No finding", "Effusion"], [1, 0, 1, 1]),
        (["abnormal", "normal"] * 2, "binary", ["normal", "abnormal"], [1, 0, 1, 0]),
        (["dog", "cat", "owl", ""], "classes", ["cat", "dog", "owl"], [1, 0, 2, np.nan]),
        (["10", "2", "3", "2.0"], "classes", ["2", "3", "10"], [2, 0, 1, 0]),
        (["1,200.5", "1.200,5", "1 200", "１２"], "value", [], [1200.5, 1200.5, 1200, 12]),  # noqa: RUF001
        (["1,5", "2,25", "-3", ""], "value", [], [1.5, 2.25, -3, np.nan]),
    ],
)
def test_a_column_is_read_as_the_kind_of_label_that_it_is(tmp_path, cells, kind, classes, values):
    source = own(tmp_path, "path;x", lambda n: f"scans/{n}.png;{cells[n % 4]}")
    (label,) = packed(source, tmp_path / "out").labels
    assert (label.kind, label.classes) == (kind, classes)
    np.testing.assert_array_equal(contents(tmp_path / "out")["label:x"], values * 3)


def test_identifiers_and_free_text_stay_out_of_the_shards(tmp_path):
    header = "path,sick,Patient ID,PatientName,StudyDate,remark"
    source = own(
        tmp_path, header, lambda n: f"scans/{n}.png,{n % 2},{'0' * (n % 2)}{n // 4},Doe{n // 4},2020010{n},Doe {n}"
    )
    assert [label.name for label in packed(source, tmp_path / "out").labels] == ["sick"]
    assert not any(b"Doe" in file.read_bytes() for file in (tmp_path / "out").iterdir())
    found = contents(tmp_path / "out")
    assert (found.groupby(found["shade"] // 4)["split"].nunique() == 1).all()


@pytest.mark.parametrize(
    ("where", "kept"),
    [("age>=26", range(6, 12)), ("age!=20|21", range(2, 12)), ("site=b|C", [1, 2, 4, 5, 7, 8, 10, 11])],
)
def test_any_column_filters(tmp_path, where, kept):
    source = own(tmp_path, "path,age,site", lambda n: f"scans/{n}.png,{20 + n},{'ABC'[n % 3]}")
    packed(source, tmp_path / "out", where=where)
    assert contents(tmp_path / "out")["shade"].tolist() == list(kept)


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        ("path,label", "scans/{n}.png,{odd}", {"finding": "lable"}, "Did you mean 'label'"),
        ("path,view", "scans/{n}.png,Frontal", {"where": "view=Frontl"}, "Did you mean 'Frontal'"),
        ("path,label", "scans/0.png,{odd}", {}, "several rows for scans/0.png"),
        ("path,label,label", "scans/{n}.png,1,0", {}, "two columns called 'label'"),
        ("path,label", "scans/{n}.png,mass, left", {}, "more cells than the header"),
        ("path,label", 'scans/{n}.png,"1,23{odd}"', {}, "decimals or thousands"),
        ("path,label", "scans/{n}.png,{mark}", {}, "--blank negative"),
        ("path,split", "scans/{n}.png,fold{odd}", {}, "is not a split"),
        ("path,patient", "scans/{n}.png,anonymous", {}, "--patient-column none"),
        ("", "scans/{n}.png,{odd}", {}, "has no header"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, header, row, options, message):
    source = own(tmp_path, header, lambda n: row.format(n=n, odd=n % 2, mark="x" * (n % 2)))
    with pytest.raises(UserError, match=message):
        packed(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_another_encoding_is_read_once_it_is_named(tmp_path):
    source = own(tmp_path, "path,état", lambda n: f"scans/{n}.png,{n % 2}")
    put(source, {"labels.csv": (source / "labels.csv").read_text().encode("cp1252")})
    with pytest.raises(UserError, match="--encoding cp1252"):
        packed(source, tmp_path / "out")
    assert packed(source, tmp_path / "out", encoding="cp1252").finding == "état"
