"""A mistake ends a command with status 2 and a message that names its cause, never with a traceback."""

import shutil
from pathlib import Path

import pytest
from pack_support import flat, put
from support import V1, run

from cfx_dist.errors import UserError

MOVED = "--training-data shards --classifier classifier"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "here"))
    return put(Path(), {"images/a.png": flat(9), "table.csv": "path\nimages/a.png\n"})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pack phantom out --size big", "--size 'big': give N or HEIGHTxWIDTH"),
        ("pack phantom out --count 1", "--count '1': Input should be greater"),
        ("pack images out --patient-pattern (", "--patient-pattern '(': it is not a regular expression"),
        ("pack table.csv out --encoding ansi", "--encoding 'ansi': there is no such encoding"),
        ("train joint --data shards", "Write settings as key=value"),
        ("explain classifier images --out out", "has no model.onnx. Give the finished run of a generator"),
    ],
)
def test_a_wrong_argument_is_named(folder, cfx, command, message):
    status, output = cfx(*command.split())
    assert status == 2 and message in output and output.count("\n") == 1, output


@pytest.mark.parametrize(
    ("file", "content", "command"),
    [
        ("shards/test.parquet", "x", "explain joint shards --out out"),
        ("shards/test-00000.tar", None, "explain joint shards --out out"),
        ("out/request.json", "x", "explain joint images --out out"),
        ("joint/inputs.json", "{", f"evaluate joint {MOVED}"),
        ("joint/scores.json", "{", f"export joint again.onnx {MOVED}"),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, cfx, file, content, command):
    put(folder, {file: content}) if content else Path(file).unlink()
    status, output = cfx(*command.split())
    assert status == 2 and file in output, output


def test_a_misspelt_network_gets_a_suggestion(folder):
    with pytest.raises(UserError, match=r"no network 'resnet-18'\. Did you mean 'resnet18'"):
        run("classifier", data="shards", out="out", network="resnet-18")
