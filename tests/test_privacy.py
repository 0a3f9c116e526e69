"""What a run gives away, and what opening one may run."""

import json
import shutil

import pytest
from pack_support import put
from support import net_source
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cfx_dist.config.recipes import load_settings
from cfx_dist.config.sweep import SweepSettings, load_space
from cfx_dist.errors import UserError
from cfx_dist.runs.sweep import Sweep


def test_no_stage_shows_an_image_when_the_report_may_not(small):
    folders = list((small / "run").rglob("tensorboard"))
    assert len(folders) == 2
    assert not any(EventAccumulator(str(folder)).Reload().Tags()["images"] for folder in folders)


def test_models_hold_no_path(small):
    models = [*(small / "run").rglob("*.safetensors"), *(small / "run").glob("*.onnx")]
    assert len(models) > 4 and not any(str(small.parent).encode() in file.read_bytes() for file in models)


@pytest.mark.parametrize("command", [["export", "again.onnx"], ["evaluate", "--out", "scores"]], ids=lambda c: c[0])
def test_code_that_a_run_names_is_not_run_unless_the_command_names_it(cfx, small, tmp_path, monkeypatch, command):
    monkeypatch.chdir(put(tmp_path, {"theirs.py": net_source()}))
    config = shutil.copytree(small / "run", tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace(f"{small}/net.py", f"{tmp_path}/theirs.py"))
    if command[0] == "evaluate":
        assert cfx(command[0], "run", *command[1:])[0] == 0  # on the run's ONNX copy of its classifier
    for name in ("classifier.onnx", "SHA256SUMS"):  # which runs of earlier releases lack
        (tmp_path / "run" / name).unlink(missing_ok=True)
    status, output = cfx(command[0], "run", *command[1:])
    assert status == 2 and f"add --classifier {tmp_path}/theirs.py:Net" in output
    assert not (tmp_path / "theirs.ran").exists()
    if command[0] == "evaluate":
        assert cfx(command[0], "run", *command[1:], "--classifier", "theirs.py:Net")[0] == 0


def test_a_sweeps_record_cannot_name_code(tmp_path):
    base = load_settings("joint", {"data": "d", "classifier": "c", "out": tmp_path})
    trial = {"trial": 0, "values": {"classifier.path": "theirs.py:Net"}, "status": "unfinished", "rungs": {}}
    put(tmp_path, {"records/0000.json": json.dumps(trial)})
    with pytest.raises(UserError, match=r"0000\.json is damaged"):
        Sweep(base, load_space("loss-weights", base), SweepSettings()).records()
