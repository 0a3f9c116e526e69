"""A repeated command knows its inputs by their content, restores what is missing, and never shares its folder."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from pack_support import contents, flat, packed, put, saved
from support import SMALL, V1, bright_or_dark, net_source, run, run_context

from cfx_dist import Explainer
from cfx_dist.errors import UserError

FUNCTIONS = """
def first(x):
    return 30 * x.mean((1, 2, 3)) - 11.7

def second(x):
    return 11.7 - 30 * x.mean((1, 2, 3))
"""


def bitmaps(folder, *shades):
    """Files of one size and date, whatever they show."""
    put(folder, {f"{n}.bmp": saved(np.full((16, 16), shade, np.uint8), "BMP") for n, shade in enumerate(shades)})
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    return sorted(folder.iterdir())


@pytest.fixture
def explain(cfx, small, tmp_path):
    return lambda *given: cfx("explain", small / "run", *given, "--out", tmp_path / "out")


def test_other_images_of_the_same_names_and_sizes_never_get_the_earlier_results(explain, tmp_path):
    assert explain(*bitmaps(tmp_path / "a", 60, 70))[0] == 0
    before = (tmp_path / "out/results.csv").read_bytes()
    for folder in ("b", "a"):  # another folder, and the files replaced in place
        status, output = explain(*bitmaps(tmp_path / folder, 160, 70))
        assert status == 2 and "1 images are changed or gone, such as 0.bmp" in output
    assert (tmp_path / "out/results.csv").read_bytes() == before


def test_a_copy_of_the_images_is_the_same_input_and_new_ones_are_added(explain, tmp_path):
    bitmaps(tmp_path / "a", 60, 70)
    assert explain(tmp_path / "a")[0] == 0
    bitmaps(tmp_path / "b", 60, 70, 160)
    (tmp_path / "b/0.bmp").touch()
    assert "Resuming: 2 of 3" in explain(tmp_path / "b")[1]
    assert (pd.read_csv(tmp_path / "out/results.csv")["before"] > 0.5).tolist() == [False, False, True]


def test_packing_knows_its_files_by_content_and_not_by_date(tmp_path):
    bitmaps(tmp_path / "in", *range(9))
    manifest = packed(tmp_path / "in", tmp_path / "out")
    bitmaps(tmp_path / "in", 99, *range(1, 9))
    with pytest.raises(UserError, match="differs in its images"):
        packed(tmp_path / "in", tmp_path / "out")
    bitmaps(tmp_path / "in", *range(9))[0].touch()
    assert packed(tmp_path / "in", tmp_path / "out") == manifest


def test_a_second_packing_is_turned_away_while_the_first_is_suspended(tmp_path):
    def table(flipped):
        return {"labels.csv": "path,sick\n" + "".join(f"{n}.png,{(n + flipped) % 2}\n" for n in range(12))}

    source = put(tmp_path / "in", {f"{n}.png": flat(n) for n in range(12)} | table(0))

    def suspended(function, jobs):
        if (tmp_path / "out/pack.json").exists():
            with pytest.raises(UserError, match="Another command is writing"):
                packed(put(source, table(1)), tmp_path / "out")
        return map(function, jobs)

    packed(source, tmp_path / "out", suspended)
    assert contents(tmp_path / "out")["label:sick"].tolist() == [0, 1] * 6


def test_a_file_that_holds_its_classifier_takes_no_other(explain, small, tmp_path):
    put(tmp_path, {"functions.py": FUNCTIONS})
    status, output = explain(small / "shards", "--classifier", tmp_path / "functions.py:second")
    assert status == 2 and "contains the classifier that it was trained against" in output


def test_a_plain_function_is_known_by_its_predictions(cfx, small, tmp_path):
    first, second = (
        f"{put(tmp_path, {'functions.py': FUNCTIONS})}/functions.py:{name}" for name in ("first", "second")
    )
    given = {"data": small / "shards", "out": tmp_path / "run"} | SMALL
    run("joint", classifier=first, **given)
    explain = ["explain", tmp_path / "run", small / "shards", "--out", tmp_path / "out", "--classifier"]
    assert cfx(*explain, first)[0] == 0
    status, output = cfx(*explain, second)
    assert status == 2 and "its predictions differ" in output
    with pytest.raises(UserError, match=r"classifier \(other predictions\)"):
        run("joint", classifier=second, **given)
    assert cfx("export", tmp_path / "run", tmp_path / "again.onnx", "--classifier", second)[0] == 2


def test_a_changed_constant_in_a_module_is_another_classifier(small, tmp_path):
    def claim(folder, shift):
        classifier = {"path": f"{put(tmp_path / folder, {'net.py': net_source(shift)})}/net.py:Net"}
        classifier["weights"] = str(small / "weights.pt")
        run_context("joint", data=small / "shards", classifier=classifier, out=tmp_path / "run", **SMALL)

    claim("first", 0)
    claim("moved", 0)
    with pytest.raises(UserError, match=r"classifier \(other predictions\)"):
        claim("changed", 0.02)


def test_the_runs_weights_are_not_loaded_over_another_model(cfx, small, tmp_path):
    put(tmp_path, {"other.py": net_source(head="torch.nn.init.ones_(self.head.weight)")})
    evaluate = ["evaluate", small / "run", "--out", tmp_path / "out", "--classifier", tmp_path / "other.py:Net"]
    status, output = cfx(*evaluate)
    assert status == 2 and "is not the classifier" in output
    assert cfx(*evaluate, "--classifier-weights", small / "weights.pt")[0] == 0


def test_weights_are_refused_for_a_file_that_has_its_own(small, tmp_path):
    classifier = {"path": str(V1 / "classifier"), "weights": str(small / "weights.pt")}
    with pytest.raises(UserError, match="holds its own weights"):
        run_context("joint", data=V1 / "shards", classifier=classifier, out=tmp_path / "run")


def test_other_data_is_not_taken_for_a_runs_own(cfx, small, tmp_path):
    packed(small / "images", tmp_path / "other", size=16, seed=1)
    status, output = cfx("evaluate", small / "run", "--out", tmp_path / "out", "--training-data", tmp_path / "other")
    assert status == 2 and "is not the data that" in output


def test_a_run_gets_its_onnx_file_back_without_training_though_its_checkpoints_are_gone(small, tmp_path, capsys):
    folder = shutil.copytree(
        small / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model.onnx", "checkpoints")
    )
    run(folder / "config.yaml", out=folder)
    images = bright_or_dark(4, channels=1)[0]
    restored, original = (Explainer(each).explain(images).edits for each in (folder, small / "run"))
    torch.testing.assert_close(restored, original)
    assert "Training" not in capsys.readouterr().out


def test_pictures_that_were_deleted_are_drawn_again(explain, small, tmp_path):
    explain(small / "shards")
    pictures = {file: file.read_bytes() for file in (tmp_path / "out").rglob("*.png")}
    shutil.rmtree(tmp_path / "out/differences")
    assert explain(small / "shards")[0] == 0
    assert {file: file.read_bytes() for file in (tmp_path / "out").rglob("*.png")} == pictures


@pytest.mark.parametrize("mend", ["replace", "remove"])
def test_work_is_kept_when_a_damaged_image_is_mended(explain, tmp_path, monkeypatch, mend):
    monkeypatch.setattr("cfx_dist.inference.inputs.FILES_PER_CHUNK", 2)
    bitmaps(tmp_path / "in", 60, 70, 80)[2].write_bytes(b"BM")
    assert "Replace or remove it" in explain(tmp_path / "in")[1]
    bitmaps(tmp_path / "in", 60, 70, 80) if mend == "replace" else (tmp_path / "in/2.bmp").unlink()
    status, output = explain(tmp_path / "in")
    assert status == 0 and "Resuming: 2 of" in output
    assert len(pd.read_csv(tmp_path / "out/results.csv")) == {"replace": 3, "remove": 2}[mend]


def test_results_that_a_spreadsheet_saved_are_kept_beside_the_real_ones(explain, small, tmp_path):
    explain(small / "shards")
    results = tmp_path / "out/results.csv"
    real, annotated = results.read_bytes(), (results.read_text().replace(",", ";") + "geprüft").encode("cp1252")
    results.write_bytes(annotated)
    assert explain(small / "shards")[0] == 0
    assert {file.read_bytes() for file in results.parent.glob("*.csv")} == {real, annotated}
    assert results.read_bytes() == real


def test_a_searchs_time_limit_may_change_on_a_resume(tmp_path):
    given = {"data": V1 / "shards", "classifier": V1 / "classifier", "out": tmp_path}
    run_context("prototype-search", search_seconds=5, **given)
    assert run_context("prototype-search", search_seconds=9, **given).settings.search_seconds == 9
