"""Lost workers, lost drivers and full disks lose no work."""

import csv
import os
import re
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image
from ray_support import BIN, Command, assert_plain, settings, until
from safetensors.torch import load_file

from cfx_dist.distributed.ray_train import on_workers


def last_step(run):
    return max((int(file.stem[5:]) for file in run.glob("checkpoints/step-*")), default=0)


def test_killing_a_worker_and_then_the_driver_changes_no_weight(cluster, cfx, shards, tmp_path):
    def train(out):
        return ["train", "classifier", *settings(data=shards, out=out, steps=400, batch_size=8, workers=2)]

    run = tmp_path / "broken"
    with Command([BIN / "cfx", *train(run), "checkpoint_seconds=0"]) as driver:
        driver.until(lambda: last_step(run))
        cluster.actors("RayTrainWorker")[0].kill()
        driver.until(lambda: "Resuming from step" in driver.output)
        resumed_at = int(re.search(r"Resuming from step (\d+)", driver.output)[1])
        driver.until(lambda: last_step(run) > resumed_at)
        driver.process.kill()
        assert "A worker was lost" in driver.output
        assert_plain(driver.output)
    until(lambda: not cluster.actors("RayTrainWorker"))
    assert resumed_at < last_step(run) < 400

    status, output = cfx(*train(run))
    assert status == 0 and "Resuming from step" in output, output
    assert cfx(*train(tmp_path / "unbroken"))[0] == 0
    weights = [load_file(folder / "model.safetensors") for folder in (run, tmp_path / "unbroken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_an_error_in_a_worker_is_shown_as_it_is_and_not_tried_again(cluster, tmp_path):
    from cfx_dist.distributed.cluster import connected
    from cfx_dist.distributed.resources import WorkerSpec

    def fail(env):
        with (tmp_path / "attempts").open("a") as attempts:
            attempts.write("x")
        raise IndexError("of our own")

    with connected(), pytest.raises(Exception, match="IndexError: of our own"):
        on_workers(fail, WorkerSpec(1, 1, 0), lambda: None, max_failures=3)
    assert (tmp_path / "attempts").read_text() == "x"


@pytest.fixture
def small_disk(cluster, tmp_path):
    """A folder, and a function that fills its disk. Who may not mount one limits the workers' file size instead."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mounted = not subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "x", folder], capture_output=True
    ).returncode

    def fill():
        if mounted:
            with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(4096))
        else:
            for worker in cluster.actors("RayTrainWorker"):
                worker.rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    yield folder, fill
    if mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_stops_a_run_clearly_and_fewer_workers_resume_it(cfx, shards, small_disk):
    disk, fill = small_disk
    train = ["train", "classifier", *settings(data=shards, out=disk / "run", steps=400, batch_size=8)]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(cfx, *train, "workers=2", "checkpoint_seconds=0")
        until(lambda: last_step(disk / "run") or running.done())
        while not running.done():  # A checkpoint that replaces an older one frees some space.
            fill()
            with suppress(TimeoutError):
                running.result(0.05)
    status, output = running.result()
    assert status == 2 and re.search(rf"Error: Cannot write {disk}/run/.*Free some space", output), output
    assert_plain(output)
    kept = last_step(disk / "run")

    (disk / "filler").unlink(missing_ok=True)
    status, output = cfx(*train, "workers=1")
    assert status == 0 and f"Resuming from step {kept}." in output and last_step(disk / "run") == 400, output
    assert "already finished" in cfx(*train)[1]
    status, output = cfx(*train, "seed=1")
    assert status == 2 and "seed (0 there, 1 here)" in output


def test_explaining_on_actors_equals_explaining_here_though_one_is_killed(
    cluster, cfx, generator_run, tmp_path, monkeypatch
):
    (tmp_path / "in").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (900, 32, 32), np.uint8)):
        Image.fromarray(image).save(tmp_path / f"in/{number}.png")
    explain = ["explain", generator_run / "model.onnx", tmp_path / "in", "--out"]
    there, here = tmp_path / "there", tmp_path / "here"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(cfx, *explain, there)
        until(lambda: any(there.glob("differences/*")) or running.done())
        actors = cluster.actors("MapActor")
        for actor in actors:
            actor.kill()
        assert actors and not (there / "results.csv").exists()
    status, output = running.result()
    assert status == 0, output
    assert_plain(output)

    monkeypatch.delenv("RAY_ADDRESS")
    assert cfx(*explain, here)[0] == 0
    with (there / "results.csv").open() as results:
        assert [row["image"] for row in csv.DictReader(results)] == sorted(os.listdir(tmp_path / "in"))  # noqa: PTH208

    def contents(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}

    assert contents(there) == contents(here)
