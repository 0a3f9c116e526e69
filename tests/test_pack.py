"""What `cfx pack` writes, and how it treats a folder that is not new."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from pack_support import contents, files_of, flat, packed, put, saved

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import SPLITS
from cfx_dist.errors import UserError
from cfx_dist.packing.writer import write_shard
from cfx_dist.parallel import IDLE_SECONDS


@pytest.fixture
def source(tmp_path):
    return put(tmp_path / "in", {f"{'ab'[n // 60]}/{n}.png": flat(n) for n in range(120)})


class Counting:
    """A mapper that works backwards, counts the shards that it writes, and may be interrupted."""

    def __init__(self, stop_after=None):
        self.stop_after, self.done = stop_after, 0

    def __call__(self, function, jobs):
        for job in reversed(list(jobs)):
            if function is write_shard:
                if self.done == self.stop_after:
                    raise KeyboardInterrupt
                self.done += 1
            yield function(job)


def test_index_manifest_and_table_describe_the_shards(source, tmp_path):
    out = tmp_path / "out"
    manifest = packed(source, out)
    assert [manifest.count(split) for split in SPLITS] == [96, 12, 12]
    labels = []
    for shard in manifest.splits["train"]:
        tar = (out / f"{shard.name}.tar").read_bytes()
        assert (len(tar), hashlib.sha256(tar).hexdigest()) == (shard.size, shard.sha256)
        first, *lines = (out / f"{shard.name}.idx").read_text().splitlines()
        assert first == f"v1.2 {shard.count}" and len(lines) == shard.count
        for image, start, size, _, text, text_start, text_size, _ in map(str.split, lines):
            assert (image, text) == ("png", "json")
            assert tar[int(start) :][: int(size)].startswith(b"\x89PNG")
            labels.append(json.loads(tar[int(text_start) :][: int(text_size)])["label"])
    column = pd.read_parquet(out / "train.parquet")["label:label"]
    assert column.dtype == np.float32 and column.tolist() == labels != sorted(labels)
    found = contents(out)
    assert found["name"].tolist() == [f"{'ab'[n // 60]}/{n}.png" for n in range(120)]


def test_an_interrupted_packing_resumes_to_the_same_bytes(source, tmp_path):
    packed(source, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        packed(source, tmp_path / "out", Counting(stop_after=3))
    assert not (tmp_path / "out/manifest.json").exists()
    packed(source, tmp_path / "out", rest := Counting())
    assert rest.done == 2 and files_of(tmp_path / "out") == files_of(tmp_path / "whole")
    assert packed(source, tmp_path / "out", Counting(stop_after=0)).count("train") == 96


def test_a_lost_shard_is_written_again(source, tmp_path):
    packed(source, tmp_path / "out")
    before = files_of(tmp_path / "out")
    (tmp_path / "out/val-00000.tar").unlink()
    packed(source, tmp_path / "out")
    assert files_of(tmp_path / "out") == before


def test_other_settings_other_data_and_other_files_are_never_overwritten(source, tmp_path):
    out = tmp_path / "out"
    packed(source, out)
    before = files_of(out)
    with pytest.raises(UserError, match=r"differs in size \(8x8 there, 16x16 here"):
        packed(source, out, size=16)
    put(source, {"a/0.png": saved(np.eye(30, dtype=np.uint8))})
    with pytest.raises(UserError, match="differs in its images or labels"):
        packed(source, out)
    with pytest.raises(UserError, match="holds files that are not packed data"):
        packed("phantom", source, count=9)
    assert files_of(out) == before


def test_a_damaged_image_is_named_and_may_be_replaced(source, tmp_path):
    put(source, {"a/7.png": flat(7)[:50]})
    with pytest.raises(UserError, match=r"a/7\.png.*--skip-damaged"):
        packed(source, tmp_path / "out")
    put(source, {"a/7.png": flat(7)})
    packed(source, tmp_path / "out")
    assert contents(tmp_path / "out")["shade"].tolist() == list(range(120))


def test_skipping_damaged_images_keeps_labels_in_step(source, tmp_path, capsys):
    put(source, {"a/7.png": b"", "b/99.png": b"junk"})
    packed(source, tmp_path / "out", skip_damaged=True)
    found = contents(tmp_path / "out")
    assert len(found) == 118 and (found["label:label"] == (found["shade"] >= 60)).all()
    assert "b/99.png" in capsys.readouterr().out and "a/7.png" in (tmp_path / "out/skipped.txt").read_text()


def test_one_colour_image_among_grey_ones_keeps_its_colour(source, tmp_path):
    put(source, {"a/0.png": saved(np.full((8, 8, 3), (2, 0, 90), np.uint8))})
    assert packed(source, tmp_path / "out").shape == [8, 8, 3]
    values = contents(tmp_path / "out").set_index("name")["values"]
    assert {value.shape for value in values} == {(8, 8, 3)} and values["a/0.png"][0, 0].tolist() == [2, 0, 90]
    assert packed(source, tmp_path / "grey", channels="grey").shape == [8, 8, 1]


def test_the_output_may_lie_inside_the_source(source):
    assert packed(source, source / "shards") == packed(source, source / "shards")


@pytest.mark.parametrize(("size", "shape", "extension"), [(64, [64, 64, 1], "png"), ("65x31", [65, 31, 1], "jpg")])
def test_the_codec_follows_the_size(tmp_path, size, shape, extension):
    manifest = packed("phantom", tmp_path, count=3, size=size)
    assert (manifest.shape, manifest.extension) == (shape, extension)
    assert contents(tmp_path)["values"][0].shape == tuple(shape[:2])


@pytest.mark.parametrize("options", [{"size": "big"}, {"size": 0}, {"split": "90,10"}, {"patient_pattern": "("}])
def test_a_wrong_setting_is_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        PackSettings.parse(options)


def start_script(tmp_path, count):
    """A script with no `__main__` guard, as a user would write it, in a process group of its own."""
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom cfx_dist.packing.pipeline import PackSettings, pack\n"
        f"pack('phantom', sys.argv[1], PackSettings(size=32, count={count}))\n"
        "assert not {'torch', 'ray'} & set(sys.modules)\n"
    )
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "2"}
    command = [sys.executable, script, tmp_path / "out"]
    return subprocess.Popen(command, env=environment, start_new_session=True, stdout=subprocess.PIPE)


def test_the_pool_writes_what_one_process_does(tmp_path):
    assert b"Packed 90" in (process := start_script(tmp_path, 90)).communicate(timeout=60)[0]
    assert process.returncode == 0
    packed("phantom", tmp_path / "alone", size=32, count=90)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "alone")


def test_ctrl_c_leaves_no_process_behind(tmp_path):
    process = start_script(tmp_path, 100_000)
    while not list(tmp_path.glob("out/*.tar")):
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=IDLE_SECONDS - 2)  # Workers share the pipe, so it closes only when the last has ended.
    assert process.returncode != 0 and not (tmp_path / "out/manifest.json").exists()
