"""What the driver refuses before any worker starts."""

import pytest
from ray_support import assert_plain, free_port

from cfx_dist.distributed.cluster import connected
from cfx_dist.distributed.resources import NodeGroup, WorkerSpec, plan
from cfx_dist.distributed.storage_checks import check_storage, require_persistent
from cfx_dist.errors import UserError
from cfx_dist.storage.location import Location

HEAD_AND_GPU_NODES = [NodeGroup(4, 0), NodeGroup(48, 4, count=2)]


def test_asking_for_more_gpus_than_exist_fails_and_does_not_wait(cluster, cfx, shards, tmp_path):
    status, output = cfx("train", "classifier", f"data={shards}", f"out={tmp_path / 'run'}", "gpus_per_worker=1")
    assert status == 2 and "at most 0 GPUs" in output and "gpus_per_worker" in output
    assert_plain(output)
    assert not (tmp_path / "run").exists()


def test_gpus_are_used_when_any_node_has_them_and_leave_cpus_for_the_other_gpus():
    assert plan(3, None, None, HEAD_AND_GPU_NODES) == WorkerSpec(3, 12, 1)
    with pytest.raises(UserError, match=r"at most 8 GPUs and 100 CPUs, which is room for 8"):
        plan(9, None, None, HEAD_AND_GPU_NODES)


@pytest.mark.parametrize(("gpus", "share", "room"), [(8, 0.6, 8), (1, 0.2, 5), (3, 0.5, 6), (2, 1, 2)])
def test_a_share_of_a_gpu_comes_from_one_card(gpus, share, room):
    assert WorkerSpec(1, 1, share).max_workers([NodeGroup(64, gpus)]) == room


def test_a_worker_must_fit_on_one_node():
    with pytest.raises(UserError, match="cpus_per_worker"):
        plan(1, 49, 0, HEAD_AND_GPU_NODES)


def test_cpus_are_shared_among_workers_and_trials():
    assert plan(2, None, None, [NodeGroup(8, 0)]) == WorkerSpec(2, 4, 0)
    assert plan(2, None, None, [NodeGroup(8, 0)], copies=16) == WorkerSpec(2, 1, 0)


def test_a_path_that_another_node_cannot_see_is_refused(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    own = Location("", "/proc/self/cwd")  # Nodes on one machine share their disk, but not this.
    with connected():
        check_storage(Location.of(tmp_path / "run"), {"data": Location.of(tmp_path / "data")})
        with pytest.raises(UserError, match=r"out=\S+ is not visible on the node"):
            check_storage(own / "run", {})
        with pytest.raises(UserError, match=r"data=\S+ is not visible on the node"):
            check_storage(Location.of(tmp_path / "run"), {"data": own / "data"})


@pytest.mark.parametrize(
    ("variable", "out", "reason"),
    [
        ("RAY_JOB_CONFIG_JSON_ENV_VAR", "runs/a", "working directory"),
        ("RAY_JOB_CONFIG_JSON_ENV_VAR", "/tmp/ray/s/runtime_resources/working_dir_files/p/a", "working directory"),
        ("RAY_CLUSTER_NAME", "/no-such-mount/a", "pod's own disk"),
    ],
)
def test_an_out_that_would_vanish_with_the_job_is_refused(monkeypatch, variable, out, reason):
    assert require_persistent(out) == Location.of(out)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setenv(variable, "x")
    with pytest.raises(UserError, match=reason):
        require_persistent(out)
    assert require_persistent("s3://bucket/a") == Location.of("s3://bucket/a")


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "http://127.0.0.1:{}"])
def test_an_address_without_a_cluster_is_named(cfx, shards, tmp_path, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address.format(free_port()))
    status, output = cfx("train", "classifier", f"data={shards}", f"out={tmp_path}")
    assert status == 2 and "RAY_ADDRESS=" in output


@pytest.mark.parametrize("uri", ["s3://key:hunter2@b/a", "s3://key:hun/hunter2@b/a", "abfs://c@a/x?sv=1&sig=hunter2"])
def test_a_uri_with_a_secret_is_refused_without_showing_it(uri):
    with pytest.raises(UserError, match="environment") as refusal:
        Location.of(uri)
    assert "hunter2" not in str(refusal.value)
