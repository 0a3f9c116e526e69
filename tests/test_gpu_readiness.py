"""What a GPU will need, as far as a CPU can tell."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import TINY, images_of, run, run_context
from torch import nn
from torch.jit._serialization import load
from torch.jit._trace import trace

from cfx_dist import Explainer, console, gpu, ort
from cfx_dist.classifiers.dynamic_batch import default_opset
from cfx_dist.classifiers.formats import _from_program, move
from cfx_dist.config.recipes import load_settings
from cfx_dist.config.sweep import SweepSettings, load_space
from cfx_dist.data.dataset import Split
from cfx_dist.data.loader import Loader
from cfx_dist.distributed.ray_train import free_tcp_address, meet_in_time
from cfx_dist.errors import UserError, first_line
from cfx_dist.methods.base import build_method
from cfx_dist.runs.sweep import Sweep
from cfx_dist.runs.train import execute, train
from cfx_dist.training.dist import DistEnv

WITHOUT_A_GPU = pytest.mark.skipif(gpu.gpu_present(), reason="needs a machine without a GPU")
DEPRECATED = pytest.mark.filterwarnings("ignore:`torch.jit")
LINKED = """
import ctypes, sys, onnxruntime
onnxruntime.preload_dlls()
for library in sys.argv[1:]:
    ctypes.CDLL(library)
"""
DOUBLING = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 18]> double (float[N] x) => (float[N] y) { y = Add(x, x) }'
).SerializeToString()


@pytest.fixture
def said():
    lines = []
    with console.redirected(lambda event: lines.append(event.text)):
        yield lines


@pytest.fixture
def joint(shards, classifier_run, tmp_path):
    return {"data": shards, "classifier": classifier_run, "out": tmp_path / "run"} | TINY


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA provider is installed on Linux")
def test_the_install_holds_every_library_that_the_cuda_provider_links():
    provider = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    listing = subprocess.run(["ldd", provider], capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"^\s*(lib\S+) =>", listing, re.MULTILINE)) - {"libcuda.so.1"}  # which is the driver's
    assert any(name.startswith("libcurand") for name in needed)
    loading = subprocess.run([sys.executable, "-c", LINKED, *needed], capture_output=True, text=True)
    assert loading.returncode == 0, loading.stderr


@WITHOUT_A_GPU
def test_a_card_that_torch_cannot_use_is_named_and_passed_over_unless_it_was_asked_for(said, monkeypatch):
    assert not DistEnv.single().on_gpu and not said
    monkeypatch.setattr(gpu, "gpu_present", lambda: True)
    monkeypatch.setattr(gpu, "describe_gpu", lambda index: "Tesla V100")
    assert not DistEnv.single().on_gpu
    assert re.fullmatch(r"PyTorch cannot use Tesla V100: .* driver 580 or later\. Running on the CPU\.", said[0])
    with pytest.raises(UserError, match=r"Tesla V100.*gpus_per_worker=0"):
        DistEnv.single(1)


@WITHOUT_A_GPU
def test_a_card_that_onnx_runtime_cannot_use_is_named_and_passed_over_unless_it_was_asked_for(said, monkeypatch):
    monkeypatch.setattr(ort, "gpu_present", lambda: True)
    monkeypatch.setattr(ort, "provider_problem", ort.provider_problem.__wrapped__)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    assert ort.choose_gpu("auto") is None
    assert re.fullmatch(r"ONNX Runtime cannot use .* Running on the CPU\.", said[0])
    with pytest.raises(UserError, match=r"ONNX Runtime cannot use.*Use the device cpu"):
        ort.choose_gpu("cuda")


def test_a_session_stays_on_its_own_gpu_in_real_float32(monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    def on_cpu(graph, options, providers):
        asked.extend(providers)
        return real(graph, options, providers=["CPUExecutionProvider"])

    assert not ort.start_session(DOUBLING)._enable_fallback
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_cpu)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(UserError, match="CUDA provider did not start"):
        ort.start_session(DOUBLING, gpu=5)
    assert (asked[0][1]["device_id"], asked[0][1]["use_tf32"]) == ("5", "0")


def test_batches_of_every_size_run_as_a_few_fixed_shapes_and_one_at_a_time(monkeypatch):
    running, overlapped, real = threading.Semaphore(), [], onnxruntime.InferenceSession.run_with_iobinding

    def watched(session, binding):
        overlapped.append(not running.acquire(blocking=False))
        time.sleep(0.0005)
        real(session, binding)
        running.release()

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", watched)
    session, inputs = ort.FixedBatchSession(DOUBLING, None, 64), [np.arange(n, dtype="f4") for n in range(1, 100)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: session.run(["y"], {"x": x})[0], inputs))
    assert all(np.array_equal(y, 2 * x) for x, y in zip(inputs, outputs, strict=True))
    assert {key[-1] for key in session.sessions} == {(64,), (8,), (1,)}
    assert overlapped and not any(overlapped)


def test_a_generator_draws_the_same_through_the_session_that_a_gpu_uses(generator_run, shards):
    images, explainer = images_of(shards)[:11], Explainer(generator_run, device="cpu")
    expected = explainer.explain(images, search=False)
    explainer.engine.whole = ort.FixedBatchSession(explainer.engine.model.SerializeToString(), None, 8)
    assert explainer.explain(images, search=False).edits == pytest.approx(expected.edits, abs=1e-5)


def test_a_pt2_file_that_was_exported_on_a_gpu_opens_without_one(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()).eval(), torch.rand(2, 1, 4, 4)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "cpu.pt2")
    cpu, cuda = (json.dumps({"type": kind, "index": index}).encode() for kind, index in (("cpu", None), ("cuda", 0)))
    with zipfile.ZipFile(tmp_path / "cpu.pt2") as saved, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as edited:
        assert any(cpu in saved.read(name) for name in saved.namelist())
        for name in saved.namelist():
            edited.writestr(name, saved.read(name).replace(cpu, cuda))
    assert torch.allclose(_from_program(tmp_path / "gpu.pt2", "", torch.device("cpu"))(x), model(x).detach())


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.ones(1)

    def forward(self, x):
        return x + torch.ones(1, device=x.device)


@DEPRECATED
def test_plain_tensors_and_traced_devices_move_with_a_classifier(tmp_path):
    meta = torch.device("meta")
    assert move(nn.Sequential(Offset()), meta)[0].mean.is_meta
    trace(nn.Sequential(Offset()), torch.ones(1)).save(tmp_path / "traced.pt")
    traced = move(load(tmp_path / "traced.pt"), meta)
    assert traced(torch.ones(1, device=meta)).is_meta


@DEPRECATED
def test_a_torchscript_error_is_told_by_its_cause():
    with pytest.raises(RuntimeError) as failure:
        trace(nn.Linear(3, 1), torch.ones(1, 3))(torch.ones(1, 4))
    assert "shapes cannot be multiplied" in first_line(failure.value)


@pytest.mark.slow
def test_a_classifier_of_a_new_opset_does_not_raise_the_exported_files(joint, tmp_path):
    ctx = run_context("joint", **joint | {"out": tmp_path / "first"})
    free, file = [{0: torch.export.Dim("batch")}], tmp_path / "new.onnx"
    example = (torch.rand(2, 1, 32, 32),)
    torch.onnx.export(ctx.classifier.network.module, example, file, dynamic_shapes=free, opset_version=22)
    run("joint", **joint | {"classifier": file, "test_images": 8, "report_images": False})
    assert default_opset(onnx.load(file)) == 22
    assert default_opset(onnx.load(joint["out"] / "model.onnx")) == 20


def test_a_few_images_do_not_fill_the_cache_and_the_splits_share_its_cap(shards, joint):
    loader = Loader(Split.open(shards, "train"), torch.device("cpu"))
    few = loader.first(5).images
    assert "images" not in vars(loader.reader)
    assert next(loader.read(np.arange(5), 5)).images.equal(few) and "images" in vars(loader.reader)
    ctx = run_context("joint", **joint, cache_gb=(loader.cache_bytes + 1000) / 1e9)
    assert [ctx.train.cache_bytes, ctx.val.cache_bytes] == [loader.cache_bytes, 0]


def test_cudnn_searches_for_kernels_in_training_alone(joint, monkeypatch):
    seen, real = set(), torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda *a, **k: (seen.add(torch.backends.cudnn.benchmark), real(*a, **k))
    )
    train(run_context("joint", **joint))
    assert seen == {True} and not torch.backends.cudnn.benchmark


def test_a_run_has_two_kinds_of_step_to_compile(joint):
    ctx = run_context("joint", **joint)
    method = build_method(ctx.settings, ctx.task)
    wanted = {tuple(name for name, weight in method.loss_weights(step / 100).items() if weight) for step in range(100)}
    assert len(wanted) == 3 and len(set(map(method.computed, wanted))) == 2


def test_a_run_whose_compilation_fails_says_so_and_ends_as_an_uncompiled_one(joint, said, monkeypatch, tmp_path):
    def broken(graph, inputs):
        raise RuntimeError("no compiler was found")

    expected, real = train(run_context("joint", **joint | {"out": tmp_path / "plain"})), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=broken))
    method = train(run_context("joint", **joint, compile=True))
    assert sum("Compilation failed" in line for line in said) == 1
    assert all(value.equal(expected.state_dict()[name]) for name, value in method.state_dict().items())


@pytest.mark.slow
def test_a_run_that_frees_its_gpus_before_scoring_trains_once_and_scores_the_same(joint, said, tmp_path):
    few = {"test_images": 8, "report_images": False}
    settings = run_context("joint", **joint | few).settings
    execute(settings, None, DistEnv(), finishing=False)
    assert not (joint["out"] / "scores.json").exists()
    said.clear()
    scores = execute(settings, None, DistEnv(), estimating=False)
    assert "Training joint" not in said and (joint["out"] / "model.onnx").exists()
    assert scores["mean_edit"] == run("joint", **joint | few | {"out": tmp_path / "whole"})["mean_edit"]


def test_a_trial_does_not_check_the_classifier_again(joint, monkeypatch):
    base, checked = load_settings("joint", joint), []
    monkeypatch.setattr("cfx_dist.runs.preflight.check_classifier", lambda *_: checked.append(True))
    sweep = Sweep.claim(base, load_space("loss-weights", base), SweepSettings(), lambda: 0)
    sweep.preflight({"trial": 0, "values": {"gate_weight": 1}})
    assert len(checked) == 1


def test_no_event_file_is_sent_twice(joint):
    train(run_context("joint", **joint, checkpoint_seconds=0), until=0.5)
    sizes = [file.stat().st_size for file in (joint["out"] / "tensorboard").iterdir()]
    assert len(sizes) == 4 and max(sizes) < 2 * min(sizes)


def test_workers_that_cannot_reach_each_other_stop_soon_and_name_the_variable():
    with pytest.raises(UserError, match=r"within 0\.05 seconds.*NCCL_SOCKET_IFNAME"):
        meet_in_time(lambda: time.sleep(1), seconds=0.05)
    assert re.fullmatch(r"tcp://127\.0\.0\.1:\d+", free_tcp_address("127.0.0.1"))
    assert not socket.has_ipv6 or re.fullmatch(r"tcp://\[::1\]:\d+", free_tcp_address("::1"))
