"""Commands under `ray job submit`, across two nodes."""

import csv
import io
import json

import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from ray_support import SAFE, assert_plain, settings
from support import TINY

from cfx_dist import Explainer
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import Manifest
from cfx_dist.packing.pipeline import pack
from cfx_dist.storage.location import Location


@pytest.fixture
def s3(monkeypatch):
    """The bucket `jobs` as this process opens it, and the options with which a job finds it at `s3://jobs`."""
    for name in SAFE:
        monkeypatch.setenv(name, SAFE[name])
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
    bucket = Location.of(f"s3://jobs?endpoint_override={endpoint}&scheme=http&allow_bucket_creation=true")
    bucket.arrow[0].create_dir("jobs")
    yield bucket, ["--runtime-env-json", json.dumps({"env_vars": {"AWS_ENDPOINT_URL": f"http://{endpoint}"}})]
    server.stop()


def test_jobs_pack_train_on_two_nodes_and_explain_with_everything_on_s3(cluster, s3, classifier_run, tmp_path):
    bucket, options = s3

    def job(*arguments):
        status, output = cluster.submit(*arguments, options=options)
        assert status == 0, output
        log = output.partition("Running entrypoint")[2].rpartition("Job '")[0]
        assert_plain(log.rpartition("\n\n")[0])
        return log

    job("pack", "phantom-independent", "s3://jobs/shards", "--size", 32, "--count", 200)
    here = pack("phantom-independent", tmp_path / "shards", PackSettings(size="32", count=200), mapper=map)
    assert Manifest.read(bucket / "shards") == here

    (bucket / "model/model.safetensors").write((classifier_run / "model.safetensors").read_bytes())
    places = {"data": "s3://jobs/shards", "classifier": "s3://jobs/model", "out": "s3://jobs/run"}
    log = job("train", "joint", *settings(**TINY, **places, workers=2))
    assert "Starting 2 workers" in log and "Training joint: 8/8" in log  # Each node has room for one.
    assert {"report.html", "scores.json", "metrics.jsonl"} <= set((bucket / "run").files())
    assert list(cluster.cache.glob("*/train-00000.tar"))
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 1), np.uint8)
    assert Explainer(bucket / "run").explain(images).counterfactuals.shape == images.shape

    job("audit", *settings(**places | {"out": "s3://jobs/audit"}, region="effusion"))
    assert "outside-region" in (bucket / "audit/report.html").read().decode()

    job("explain", "s3://jobs/run/model.onnx", "s3://jobs/shards", "--out", "s3://jobs/explained")
    rows = list(csv.DictReader(io.StringIO((bucket / "explained/results.csv").read().decode())))
    assert len({row["image"] for row in rows}) == len(rows) == here.count("test")
    assert {row["picture"] for row in rows} <= set((bucket / "explained").files())


def test_a_job_whose_out_would_be_lost_fails_and_says_why(cluster, shards, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"method: classifier\ndata: {shards}\nout: runs/a\n")
    status, output = cluster.submit("train", "recipe.yaml", options=["--working-dir", tmp_path])
    assert status != 0 and "out=runs/a lies in the job's working directory" in output and "exit code 2" in output
