"""`Explainer`, `cfx explain` and start-up. The generator is barely trained, so the search is timed as one try."""

import tempfile
from functools import partial

import numpy as np
from common import cfx, read_images, train
from data import codec_rate

from cfx_dist import Explainer
from cfx_dist.config.pack import PackSettings
from cfx_dist.data.images import encode_image
from cfx_dist.inference.visualize import difference_png
from cfx_dist.packing.pipeline import pack
from cfx_dist.storage.location import Location


def generator(case):
    """A run in OUT/SIDExCHANNELS is used if it is there: put a trained one there to time real searches."""
    run = case.out / f"{case.side}x{case.channels}"
    if not (run / "scores.json").exists():
        from training import joint_settings

        train("joint", **joint_settings(case, run, steps=4, twin_steps=1, test_images=8, report_images=False))
    return run


def explainer(case):
    import onnxruntime
    import torch

    from cfx_dist.evaluation.baselines import LatentShift
    from cfx_dist.inference.torch_engine import TorchEngine
    from cfx_dist.runs.export import open_generator
    from cfx_dist.training.dist import DistEnv

    ours = Explainer(generator(case))
    images = read_images(case.shards, "train", 512 if torch.cuda.is_available() else max(16, 2**20 // case.side**2))
    provider = "CUDAExecutionProvider" if ours.engine.on_gpu else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(generator(case) / "model.onnx", providers=[provider])

    def plain(batch):
        feeds = {
            "image": batch,
            "target": np.full(len(batch), -1, np.float32),
            "output": np.zeros(len(batch), np.int64),
        }
        return len(session.run(None, feeds)[0])

    def flips(batch, search=False):
        return len(ours.explain(batch, search=search).reached)

    once = case.rate(partial(flips, images))
    yield "`Explainer`, one pass", once, "`session.run`", case.rate(partial(plain, images))
    yield (
        "`Explainer`, batch 1",
        case.rate(partial(flips, images[:1])),
        "`session.run`",
        case.rate(partial(plain, images[:1])),
    )
    yield "One try of the strength search", case.rate(lambda: len(ours.predict(images))), "", 0
    ctx, rival = open_generator(Location.of(generator(case)), DistEnv.single())
    shift = TorchEngine(LatentShift(ctx.task, rival, None))
    few = images[: max(4, 2**18 // case.side**2) if not ours.engine.on_gpu else 64]
    asked = few, np.full(len(few), np.nan), np.zeros(len(few), np.int64)
    yield (
        "`Explainer`, one pass",
        once,
        "batched Latent Shift",
        case.rate(lambda: len(shift.generate(*asked).goal), False),
    )


def command(case):
    ours, images = Explainer(generator(case)), read_images(case.shards, "train", max(16, 2**20 // case.side**2))
    model = case.rate(lambda: len(ours.explain(images).reached))
    edit = ours.explain(images[:1]).edits[0]
    codecs = codec_rate(case, lambda image: (encode_image(image, "png"), difference_png(edit)))
    with tempfile.TemporaryDirectory() as out:
        seconds = cfx("explain", generator(case), case.folder / "files", "--out", out)
    slower = "the model alone" if model < codecs else "decoding and encoding alone"
    yield "`cfx explain`, start-up included", case.count / seconds, slower, min(model, codecs)


def prototype_search(case):
    """On digits of MNIST's size. The search takes all of its published steps, whatever the networks have learned."""
    from papers_common import trained

    from cfx_dist.inference.torch_engine import engine_for

    data, model = case.out / "digits", case.out / "digits-classifier"
    pack("digits", data, PackSettings(size="28"))
    train("classifier", model, data=data, steps=200)
    brief = {"data": data, "classifier": model, "steps": 4}
    train("joint", case.out / "digits-joint", twin_steps=1, test_images=8, **brief)
    search = engine_for(trained("prototype-search", case.out / "digits-search", **brief)[1])
    ours, images = Explainer(case.out / "digits-joint"), read_images(data, "train")
    one = images[:1], np.full(1, np.nan, np.float32), np.zeros(1, int)
    slow = case.rate(lambda: len(search.generate(*one).goal), False)
    fast = case.rate(lambda: len(ours.explain(images, search=False).reached))
    yield "`Explainer` on digits of 28 px", fast, "prototype search, one image at a time", slow


def start_up(case):
    yield "`cfx --help`, seconds", min(cfx("--help") for _ in range(5)), "", 0
    with tempfile.TemporaryDirectory() as out:
        yield "`cfx explain` of one image, seconds", cfx("explain", generator(case), case.files[0], "--out", out), "", 0
