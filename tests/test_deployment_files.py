"""The files in cluster/, as far as they can be checked without a cloud, Kubernetes or a registry."""

import os
import re
import shlex
import signal
import sys
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private import util
from ray.autoscaler._private.kuberay import node_provider
from ray.runtime_env import RuntimeEnv
from ray_support import BIN, Command, Recorder, free_port, until
from support import ROOT

from cfx_dist.config.base import parse_overrides
from cfx_dist.config.recipes import load_settings
from cfx_dist.distributed import resources
from cfx_dist.distributed.resources import WorkerSpec, autoscaled, plan
from cfx_dist.errors import UserError


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_the_vm_launcher_file_is_valid_and_its_unstarted_gpus_count(tmp_path, monkeypatch):
    util.validate_config(config := util.prepare_config(read("vms.yaml")))
    assert config["auth_mode"] == "token"
    assert "--gpus all" in config["docker"]["worker_run_options"]
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))  # as the launcher leaves it
    monkeypatch.setenv("HOME", str(tmp_path))
    assert plan(8, None, None, autoscaled()) == WorkerSpec(8, 8, 1)
    with pytest.raises(UserError, match="at most 8 GPUs"):
        plan(9, None, None, autoscaled())


def test_the_rayjob_is_read_by_rays_autoscaler_and_has_room_for_its_command(tmp_path, monkeypatch):
    job = read("rayjob.yaml")
    spec = job["spec"]["rayClusterSpec"]
    assert (job["apiVersion"], job["kind"], spec["authOptions"]) == ("ray.io/v1", "RayJob", {"mode": "token"})
    _, command, recipe, *overrides = shlex.split(job["spec"]["entrypoint"])
    settings = load_settings(recipe, parse_overrides(overrides))
    assert command == "train" and settings.out.startswith("s3://")

    stored = {"rayclusters/a": {"metadata": {"name": "a", "namespace": "default"}, "spec": spec}}
    monkeypatch.setattr(node_provider.KubernetesHttpApiClient, "get", lambda _, path: stored[path])
    (tmp_path / "namespace").write_text("default")
    monkeypatch.setattr(resources, "POD_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_CLUSTER_NAME", "a")
    assert plan(settings.workers, None, None, autoscaled()) == WorkerSpec(4, 7, 1)


def test_the_image_has_this_ray_and_copies_files_that_exist():
    text = (ROOT / "cluster/Dockerfile").read_text()
    version = re.search(r"^FROM rayproject/ray:([\d.]+)-", text, re.MULTILINE)[1]
    assert version == read("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert version.split(".")[:2] == ray.__version__.split(".")[:2]
    copied = [name for line in re.findall(r"^COPY --\S+ (.*) \S+$", text, re.MULTILINE) for name in line.split()]
    assert "cfx_dist" in copied and all((ROOT / name).exists() for name in copied)


def test_the_runtime_environment_installs_this_checkout_and_uploads_all_that_its_build_needs():
    environment, project = RuntimeEnv(**read("runtime-env.yaml")), tomllib.loads((ROOT / "pyproject.toml").read_text())
    (requirement,) = environment.pip_config()["packages"]
    assert requirement == project["project"]["name"] + " @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    excluded = {pattern.removeprefix("/") for pattern in environment["excludes"] if pattern.startswith("/")}
    assert len(excluded) == len(environment["excludes"]) and not needed & excluded  # `data` would match at any depth


@pytest.mark.skipif(sys.platform != "linux", reason="reads other processes' sockets")
def test_the_local_head_takes_jobs_with_its_token_alone_and_stays_on_loopback(tmp_path):
    recorder, port = Recorder(tmp_path / "recorder"), free_port()
    start = [ROOT / "cluster/local.sh", "--num-cpus=1", f"--dashboard-agent-listen-port={free_port()}"]
    with Command(start, recorder.env | {"DASHBOARD_PORT": str(port)}) as head:
        head.until(lambda: "ray job submit" in head.output)
        source = re.search(r"source (\S+)", head.output)[1]
        submit = [BIN / "ray", "job", "submit", "--address", f"http://127.0.0.1:{port}", "--", "cfx", "recipes"]
        with Command(submit, recorder.env | {"RAY_AUTH_MODE": "disabled"}) as stranger:  # so that the head refuses
            assert stranger.wait() != 0 and "AuthenticationError" in stranger.output, stranger.output
        with Command(["bash", "-c", f"source {source} && ray job submit -- cfx recipes"], recorder.env) as owner:
            assert owner.wait() == 0 and "image-residual" in owner.output, owner.output
        assert recorder.addresses() == {"127.0.0.1"}
        os.killpg(head.process.pid, signal.SIGINT)
        assert head.wait() == 130
    until(lambda: not recorder.processes())
    assert recorder.calls() == [] and not Path(source).parent.exists()
