"""Whatever stored file is damaged, each command gives the right result or stops with advice that mends it."""

import copy
import json
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from pack_support import packed
from safetensors.torch import load_file
from support import SMALL, V1, bright_or_dark, run

from cfx_dist.cli import main
from cfx_dist.config.recipes import load_settings
from cfx_dist.config.sweep import SweepSettings, load_space
from cfx_dist.distributed.ray_tune import SweepSearcher
from cfx_dist.errors import UserError
from cfx_dist.inference import onnx_export
from cfx_dist.runs.sweep import Sweep

DAMAGES = ["flipped bit", "zeros", "truncation"]
FILES = [
    *("shards/test-00000.tar", "shards/train-00000.tar", "shards/test-00000.idx", "shards/test.parquet"),
    *("shards/manifest.json", "shards/pack.json", "classifier/model.safetensors"),
    *("run/config.yaml", "run/inputs.json", "run/model.safetensors", "run/model.onnx", "run/scores.json"),
    *("run/report.html", "run/metrics.jsonl", "run/SHA256SUMS", "run/twins.safetensors"),
    *("explained/request.json", "explained/results.csv", "explained/.parts/*", "explained/differences/*/0001.png"),
]


def damage(file, kind, seed=0):
    rng, content = np.random.default_rng([zlib.crc32(file.name.encode()), seed]), bytearray(file.read_bytes())
    place = rng.choice(np.flatnonzero(content))
    if kind == "flipped bit":
        content[place] ^= 1 << rng.integers(8)
    elif kind == "zeros":
        content[place : place + 4096] = bytes(len(content[place : place + 4096]))
    file.write_bytes(content[:place] if kind == "truncation" else content)


def as_command(*words):
    def command():
        if status := main(list(words)):
            assert status == 2
            raise UserError

    return command


def explained(folder):
    return {
        str(file.relative_to(folder)): file.read_bytes()
        for file in [*Path(folder).rglob("*.png"), Path(folder, "results.csv")]
    }


def scores_in(file):
    return {key: json.loads(Path(file).read_text())[key] for key in ("flip_rate", "confirmed_flip_rate", "mean_edit")}


def weights_in(file):
    return {name: value.numpy().tobytes() for name, value in load_file(file).items()}


WRITERS = {
    "shards": lambda: packed("data.npz", "shards", size=16, codec="jpg"),
    "classifier": lambda: run("classifier", data="shards", out="classifier", network="mlp", steps=20, batch_size=16),
    "run": lambda: run("joint", data="shards", classifier="classifier", out="run", **SMALL),
    "explained": as_command("explain", "run", "shards", "--out", "explained"),
}
READERS = [
    (as_command("explain", "run", "shards", "--out", "new/explained"), lambda: explained("new/explained")),
    (as_command("export", "run", "new/model.onnx"), lambda: Path("new/model.onnx").read_bytes()),
    (as_command("evaluate", "run", "--out", "new/scores"), lambda: scores_in("new/scores/scores.json")),
]
RESULTS = {
    "shards": lambda: {file.name: file.read_bytes() for file in Path("shards").glob("t*")},
    "classifier": lambda: weights_in("classifier/model.safetensors"),
    "run": lambda: [Path("run", name).read_bytes() for name in ("model.onnx", "scores.json", "report.html")],
    "explained": lambda: explained("explained"),
}
COMMANDS = [*READERS, *((WRITERS[folder], RESULTS[folder]) for folder in WRITERS)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working folder, a whole copy of it, and each command's right result.

    Slow steps that follow from their arguments alone are remembered.
    """
    folder, traced, real_trace = tmp_path_factory.mktemp("project"), {}, onnx_export.trace

    def trace(module, *arguments):
        key = b"".join(value.numpy().tobytes() for value in module.state_dict().values())
        traced[key] = traced.get(key) or real_trace(module, *arguments)
        return copy.deepcopy(traced[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_export, "trace", trace)
        patch.setattr("cfx_dist.runs.train.estimate", lambda ctx: "")
        patch.setattr("cfx_dist.evaluation.figures.training_curves", lambda history: [(str(len(history)), b"")])
        patch.setattr("cfx_dist.evaluation.figures.target_against_achieved", lambda *values: np.stack(values).tobytes())
        patch.setattr("cfx_dist.papers.extras.latent_plane", lambda results: None)
        patch.chdir(folder)
        np.savez("data.npz", **dict(zip("xy", bright_or_dark(40, channels=1), strict=True)))
        for command in WRITERS.values():
            command()
        whole = shutil.copytree(folder, tmp_path_factory.mktemp("whole"), dirs_exist_ok=True)
        yield folder, whole, [(command(), result())[1] for command, result in COMMANDS]


@pytest.fixture
def right(project):
    folder, whole, results = project
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copytree(whole, folder, dirs_exist_ok=True)
    return results


def following_advice(command, capsys):
    """Runs `command`, after doing what its error says if it has one."""
    try:
        return command()
    except UserError as error:
        message = str(error) or capsys.readouterr().err
    folder = re.search(r"project\d*/(\w+)/\S+ is damaged", message)[1]
    if "delete the folder" in message:
        shutil.rmtree(folder)
    else:
        assert re.search(rf"[Rr]epeat the `cfx {'pack' if folder == 'shards' else 'train'}`", message), message
    WRITERS[folder]()
    return command()


@pytest.mark.parametrize("kind", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_every_command_is_right_or_says_how_to_mend_the_file(name, kind, right, capsys, request):
    (file,) = Path().glob(name)
    damage(file, kind, request.config.getoption("damage_seed"))
    for (command, result), expected in zip(COMMANDS, right, strict=True):
        if command is WRITERS["explained"] or not name.startswith("explained"):  # which no other command opens
            following_advice(command, capsys)
            assert result() == expected


@pytest.mark.parametrize("kind", DAMAGES)
@pytest.mark.parametrize("name", ["checkpoints/step-*", "survey.safetensors"])
def test_an_unfinished_run_ends_with_the_right_weights(name, kind, right):
    expected = weights_in("run/model.safetensors")
    Path("run/model.safetensors").unlink()
    damage(max(Path("run").glob(name)), kind)
    WRITERS["run"]()
    assert weights_in("run/model.safetensors") == expected


@pytest.mark.parametrize("kind", DAMAGES)
@pytest.mark.parametrize(
    "name", ["train-00000.tar", "train-00000.idx", ".packing/train-00000.json", ".packing/train-00000.tag.bits"]
)
def test_an_unfinished_packing_ends_with_the_right_files(name, kind, tmp_path):
    def interrupted(function, jobs):
        yield from map(function, jobs)
        raise KeyboardInterrupt

    expected = packed("phantom", tmp_path / "whole", count=12, size=32)
    with suppress(KeyboardInterrupt):
        packed("phantom", tmp_path / "out", interrupted, count=12, size=32)
    damage(tmp_path / "out" / name, kind)
    assert packed("phantom", tmp_path / "out", count=12, size=32) == expected
    assert all(
        file.read_bytes() == (tmp_path / "out" / file.name).read_bytes() for file in (tmp_path / "whole").glob("t*")
    )


@pytest.mark.parametrize("kind", DAMAGES)
@pytest.mark.parametrize("name", ["sweep.json", "records/0000.json", "records/0001.json"])
def test_a_sweep_goes_on_once_its_advice_is_followed(name, kind, tmp_path):
    given = {"data": V1 / "shards", "classifier": V1 / "classifier", "out": tmp_path / "sweep"}
    base = load_settings("joint", given)

    def suggested():
        searcher = SweepSearcher(
            Sweep.claim(base, load_space("loss-weights", base), SweepSettings(trials=3), lambda: 0)
        )
        return sorted(searcher.suggest(str(number))["number"] for number in range(3))

    suggested()
    damage(file := tmp_path / "sweep" / name, kind)
    with pytest.raises(UserError, match=f"{name} is damaged") as error:
        suggested()
    file.unlink() if "Delete it" in str(error.value) else shutil.rmtree(tmp_path / "sweep")
    assert suggested() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("shards/manifest.json", b'"test"', b'"tesu"'),
        ("shards/manifest.json", b'"format_version"', b'"format_versioo"'),
        ("joint/model.onnx", b'"format_version"', b'"format_versioo"'),
        ("joint/model.onnx", b'"shape":[', b'"shape":{'),
        ("joint/model.onnx", b"Sigmoid", b"Sigmoie"),
    ],
)
def test_damage_to_a_file_without_a_checksum_gives_no_traceback(name, old, new, cfx, tmp_path):
    file = shutil.copytree(V1, tmp_path / "v1") / name
    file.write_bytes(file.read_bytes().replace(old, new))
    status, output = cfx("explain", tmp_path / "v1/joint", tmp_path / "v1/shards", "--out", tmp_path / "out")
    assert status == 2 and name in output and "epeat the `cfx" in output


def test_shards_of_format_1_are_mended_to_what_their_runs_know(tmp_path):
    folder = shutil.copytree(V1 / "shards", tmp_path / "shards")
    damage(folder / "train-00001.idx", "truncation")
    manifest = packed("phantom", folder, size=16, count=90)
    assert (folder / "train-00001.idx").read_bytes() == (V1 / "shards/train-00001.idx").read_bytes()
    assert manifest.fingerprint() == json.loads((V1 / "joint/inputs.json").read_text())["fingerprints"]["data"]
    assert manifest.pixel_ranges is None
