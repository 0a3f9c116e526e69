"""Each of the user's images gets in once, and nothing else does."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from pack_support import contents, dicom, flat, packed, put, saved, tarred
from support import bright_or_dark

NOISE = bright_or_dark(20, channels=1)[0][..., 0]
MASK = np.pad(np.full((8, 8), 255, np.uint8), 4)


@pytest.fixture(params=["pack", "explain"])
def taken(request, cfx, small, tmp_path):
    """The names of the images that a command takes from a folder, and what it says."""

    def command(source, *options):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        if request.param == "pack":
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("LOKY_MAX_CPU_COUNT", "1")
                status, output = cfx("pack", source, out, "--size", 8, *options)
            return set() if status else set(contents(out)["name"]), output
        status, output = cfx("explain", small / "run", source, "--out", out, *options)
        return set() if status else set(pd.read_csv(out / "results.csv")["image"]), output

    return command


def noise(pattern, count=6):
    return {pattern.format(n): saved(NOISE[n]) for n in range(count)}


def test_a_link_that_leads_back_up_is_not_followed_and_another_is(taken, tmp_path):
    source = put(tmp_path / "in", noise("a/{}.png"))
    put(tmp_path / "elsewhere", {"x.png": saved(NOISE[9])})
    for name, target in {"a/loop": source, "up": tmp_path, "b": tmp_path / "elsewhere"}.items():
        (source / name).symlink_to(target)
    assert taken(source)[0] == {*noise("a/{}.png"), "b/x.png"}


@pytest.mark.parametrize("pattern", ["masks/{}.png", "images/{}_segmentation.png", "GT/{}.jpg"])
def test_masks_are_left_out(taken, tmp_path, pattern):
    masks = {pattern.format(n): saved(np.roll(MASK, n), "JPEG" if "jpg" in pattern else "PNG") for n in range(6)}
    names, output = taken(put(tmp_path / "in", noise("images/{}.png") | masks))
    assert names == set(noise("images/{}.png")) and "Left out 6 segmentation masks" in output


def test_a_class_may_be_called_mask(taken, tmp_path):
    files = {f"{['mask', 'face'][n % 2]}/{n // 2}.png": saved(NOISE[n]) for n in range(12)}
    assert taken(put(tmp_path / "in", files))[0] == set(files)


def test_an_earlier_output_inside_the_folder_is_left_out(taken, cfx, small, tmp_path):
    source = put(tmp_path / "in", noise("a/{}.png") | {"a/request.json": "{}"})
    assert cfx("explain", small / "run", source, "--out", source / "explained")[0] == 0
    assert taken(source)[0] == set(noise("a/{}.png"))


def test_every_readable_picture_is_taken_and_the_rest_is_named(taken, tmp_path):
    forms = {"a.gif": "GIF", "b.jp2": "JPEG2000", "c": "JPEG", "d.png": "PNG"}
    files = {name: saved(image, kind) for (name, kind), image in zip(forms.items(), NOISE, strict=False)}
    files |= {"e.IMA": dicom(NOISE[5]), "f.v2": dicom(NOISE[6])}
    names, output = taken(source := put(tmp_path / "in", files | {"g.heic": b"\0\0\0\x18ftypheic"}))
    assert names == set(files) and "g.heic" in output
    (source / "gone.png").symlink_to(tmp_path / "nowhere.png")
    names, output = taken(source)
    assert not names and "gone.png" in output and "--skip-damaged" in output


def test_any_name_that_the_disk_allows_is_taken(taken, tmp_path):
    long = "é" * 124 + "x.png"
    source = put(tmp_path / "in", noise("{}.png") | {long: saved(NOISE[7])})
    put(source, {os.fsdecode(b"r\xf6ntgen/\xe9.png"): saved(NOISE[8]), os.fsdecode(b"\xff.txt"): "stray"})
    assert taken(source)[0] == {*noise("{}.png"), long, r"r\xf6ntgen/\xe9.png"}


def test_an_image_in_train_and_test_is_kept_in_train_alone(tmp_path, capsys):
    files = {f"{'test' if n < 4 else 'val' if n < 8 else 'train'}/{n}.png": flat(n) for n in range(20)}
    packed(put(tmp_path / "in", files | {"train/copy.png": flat(0)}), tmp_path / "out")
    found = contents(tmp_path / "out")
    assert found["shade"].tolist() == list(range(20)) and found["split"][0] == "train"
    assert "as test/0.png is to train/copy.png" in capsys.readouterr().out


def test_an_image_in_both_classes_has_no_label(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.png": flat(n) for n in range(20)} | {"b/copy.png": flat(0), "b/same.png": flat(1)}
    packed(put(tmp_path / "in", files), tmp_path / "out")
    np.testing.assert_array_equal(contents(tmp_path / "out")["label:label"], [np.nan, 1, *[0, 1] * 9])


def test_copies_in_an_npz_are_packed_once(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=NOISE, x_test=NOISE[:2] // 2, x_val=NOISE[:3])
    assert sum(map(packed(tmp_path / "a.npz", tmp_path / "out").count, ("train", "val", "test"))) == 22


def test_a_tar_member_whose_name_is_not_utf8_stays_in_its_folder(tmp_path):
    members = {os.fsdecode(b"films\\caf\xe9%d.png" % n): saved(NOISE[n]) for n in range(6)}
    packed(put(tmp_path / "in", {"a.tar": tarred(members)}) / "a.tar", tmp_path / "out")
    assert set(contents(tmp_path / "out")["name"]) == {rf"a.tar/films/caf\xe9{n}.png" for n in range(6)}
