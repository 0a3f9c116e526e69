"""Models as converters and training scripts leave them are read rightly, or refused with the setting that is needed."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from pack_support import flat, packed, put
from support import SMALL, bright_or_dark, net_source, run, run_context
from torch import nn

from cfx_dist import Explainer
from cfx_dist.config.classifier import FROM_PYTHON
from cfx_dist.data.dataset import Split
from cfx_dist.data.transforms import to_float
from cfx_dist.errors import UserError

X, Y = bright_or_dark(200)
LOGITS = 30 * X.mean((1, 2, 3)) / 255 - 11.7
MEANS = "pooled = GlobalAveragePool(x) means = Flatten(pooled)"
LINEAR = {"w": [[10.0]] * 3, "b": [-11.7]}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def brightness(x):
    return 30 * x.mean((1, 2, 3))[:, None] - 11.7


@pytest.fixture
def opened(tmp_path):
    """The checked classifier of a new run on the arrays `x` and `y`, or on `data`."""
    runs = iter(range(9))

    def open_run(model, x=X, y=Y, data=None, start=run_context, **settings):
        if data is None and not (data := tmp_path / "shards").exists():
            np.savez(tmp_path / "data.npz", x=x, **{} if y is None else {"y": y})
            packed(tmp_path / "data.npz", data, size=None)
        given = Model(model) if callable(model) else None
        classifier = {"path": FROM_PYTHON if given else str(model), **settings}
        started = start("joint", given, data=data, out=tmp_path / f"run{next(runs)}", classifier=classifier, **SMALL)
        return getattr(started, "classifier", None)

    return open_run


@pytest.fixture
def onnx_file(tmp_path):
    def save(signature, body, metadata=(), **weights):
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 13, "ai.onnx.ml": 1]> m {signature} {{ {body} }}'
        )
        for name, value in weights.items():
            model.graph.initializer.append(
                numpy_helper.from_array(np.array(value, "i8" if name == "dims" else "f4"), name)
            )
        helper.set_model_props(model, dict(metadata))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def log_odds(classifier, images=X[:5]):
    return classifier(to_float(torch.from_numpy(images))).detach().numpy()


def nearest(centres):
    """A softmax over the brightnesses `centres`."""
    return lambda x: -3000 * (x.mean((1, 2, 3))[:, None] - torch.tensor(centres) / 255).square()


def calibration(count):
    y = np.arange(20 * count) % count
    return {"x": np.uint8(np.random.default_rng(0).integers(0, 21, (len(y), 8, 8)) + 20 * y[:, None, None]), "y": y}


@pytest.mark.parametrize("order", [sorted(map(str, range(11))), ["0", "2", "1", "3"]], ids=len)
def test_outputs_in_another_order_than_the_classes_are_refused_with_their_names(opened, order):
    model = nearest([10 + 20 * int(name) for name in order])
    with pytest.raises(UserError, match=rf"classifier\.names={','.join(order)}\."):
        opened(model, **calibration(len(order)))
    assert opened(model, names=order).outputs.names == order


def test_a_one_hot_table_suits_a_softmax_and_independent_labels_do_not(opened, tmp_path):
    def table(name, cell):
        rows = [f"{n}.png," + ",".join(str(int(cell(n // 30, k))) for k in range(3)) for n in range(90)]
        put(
            tmp_path / "in",
            {f"{n}.png": flat(n + 30 * (n // 30)) for n in range(90)} | {name: "\n".join(["image,a,b,c", *rows])},
        )
        packed(tmp_path / "in" / name, tmp_path / f"{name}-shards")
        return {"data": tmp_path / f"{name}-shards", "kind": "softmax", "names": "a,b,c"}

    assert opened(nearest([15, 75, 135]), **table("one.csv", lambda own, k: own == k)).outputs.kind == "softmax"
    with pytest.raises(UserError, match=r"independent labels.*kind=labels"):
        opened(nearest([15, 75, 135]), **table("many.csv", lambda own, k: own >= k))


@pytest.mark.parametrize("y", [Y, None], ids=["labelled", "unlabelled"])
def test_two_independent_logits_are_not_taken_for_a_softmax(opened, y):
    def two(x):
        return torch.cat(
            [brightness(x), 100 * (x[:, 0, -1].mean(1, keepdim=True) - x[:, 1, -1].mean(1, keepdim=True))], 1
        )

    with pytest.raises(UserError, match=r"classifier\.kind=labels if they are independent"):
        opened(two, y=y)
    assert opened(two, kind="labels").outputs.explained == [0, 1]
    assert opened(lambda x: brightness(x) * torch.tensor([-0.4, 0.6])).outputs.kind == "binary"


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rare_findings_classes_are_named_by_all_of_its_images(opened, tmp_path, sign):
    """The one positive among the first images is mislabelled."""
    x = np.random.default_rng(0).integers(60, 100, (700, 8, 8), np.uint8)
    np.savez(tmp_path / "plain.npz", x=x)
    packed(tmp_path / "plain.npz", tmp_path / "plain")
    order = [int(name[2:]) for name in Split.open(tmp_path / "plain", "train").names()]
    y = np.zeros(700, int)
    y[order[0]], y[order[300:312]] = 1, 1
    x[order[0]] -= 30
    x[order[300:312]] += 60
    np.savez(tmp_path / "rare.npz", x=x, y=y)
    packed(tmp_path / "rare.npz", tmp_path / "rare")
    sides = opened(lambda x: sign * brightness(x), data=tmp_path / "rare").outputs.binary_classes
    assert sides == ["negative", "positive"][::sign]


def test_names_in_the_wrong_order_are_refused(opened):
    with pytest.raises(UserError, match=r"opposite of its name.*classifier\.names=positive,negative"):
        opened(lambda x: -brightness(x), names="negative,positive")


def test_bgr_and_the_range_that_an_onnx_file_declares_are_used(opened, onnx_file):
    declared = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    w = [[0.12], [0], [0]]
    file = onnx_file(
        "(float[N,3,16,16] x) => (float[N,1] y)", f"{MEANS} y = Gemm(means, w, b)", declared, w=w, b=[-11.7]
    )
    images = X[:5] // np.uint8([3, 2, 1])
    assert log_odds(opened(file), images)[:, 0] == pytest.approx(0.12 * images[..., 2].mean((1, 2)) - 11.7, abs=1e-3)


def test_the_probabilities_behind_a_zipmap_are_read_and_a_class_number_is_not(opened, onnx_file):
    body = f"{MEANS} z = Gemm(means, w, b) p = Softmax<axis=1>(z) label = ArgMax<axis=1, keepdims=0>(p)"
    weights = {"w": [[0, 10]] * 3, "b": [0, -11.7]}
    zipped = f"{body} chances = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(p)"
    file = onnx_file("(float[N,3,16,16] x) => (int64[N] label, seq(map(int64, float)) chances)", zipped, **weights)
    assert log_odds(opened(file, returns="probabilities"))[:, 0] == pytest.approx(LOGITS[:5], abs=1e-3)
    with pytest.raises(UserError, match="no float output, only label"):
        opened(onnx_file("(float[N,3,16,16] x) => (int64[N] label)", body, **weights))


def test_a_function_that_returns_class_numbers_is_refused(small, tmp_path):
    put(tmp_path, {"numbers.py": "def predict(x):\n    return 2 * (x.mean((1, 2, 3)) > 0.39)"})
    with pytest.raises(UserError, match="class numbers"):
        run_context("joint", data=small / "shards", classifier=f"{tmp_path}/numbers.py:predict", out=tmp_path / "run")


def test_the_scores_are_found_among_several_results(opened, onnx_file):
    def results(name):
        return lambda x: {"features": x.flatten(1), name: brightness(x)}

    file = onnx_file(
        "(float[N,3,16,16] x) => (float[N,3] means, float[N,1] y)", f"{MEANS} y = Gemm(means, w, b)", **LINEAR
    )
    for model in (results("y"), file):
        with pytest.raises(UserError, match=r"\by\b.*classifier\.key"):
            opened(model)
    for classifier in (opened(results("logits")), opened(results("y"), key="y"), opened(file, key="y")):
        assert log_odds(classifier)[:, 0] == pytest.approx(LOGITS[:5], abs=1e-3)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "model."])
def test_weights_load_whatever_wrapped_the_model(opened, small, tmp_path, prefix):
    weights = {prefix + name: value for name, value in torch.load(small / "weights.pt").items()}
    torch.save({"epoch": 3, "model_state_dict": weights} if prefix == "model." else weights, tmp_path / "best.pth")
    classifier = opened(f"{small}/net.py:Net", weights=str(tmp_path / "best.pth"))
    assert log_odds(classifier)[:, 0] == pytest.approx(LOGITS[:5], abs=0.1)


def test_forgotten_weights_are_named(opened, tmp_path):
    with pytest.raises(UserError, match=r"random weights.*classifier\.weights"):
        opened(f"{put(tmp_path, {'bare.py': net_source()})}/bare.py:Net")


def test_a_quantised_file_gets_a_student_and_a_quantising_module_is_refused(opened, onnx_file):
    from onnxruntime.quantization import quantize_dynamic

    body = "flat = Flatten(x) z = MatMul(flat, w) y = Add(z, b)"
    file = onnx_file("(float[N,3,16,16] x) => (float[N,1] y)", body, w=[[30 / 768]] * 768, b=[-11.7])
    quantize_dynamic(file, file, reduce_range=True)  # Full 8-bit weights overflow on a CPU with AVX2 alone.
    assert not opened(file).network.differentiable

    def quantising(x):
        scale = x.flatten(1).max(1).values.view(-1, 1, 1, 1) / 255
        return brightness((x / scale).round().detach() * scale)

    with pytest.raises(UserError, match="gradient is missing for pixels that change the output"):
        opened(quantising)


TOKENS = "flat = Reshape(x, dims) all = Concat<axis=2>(token, flat) means = ReduceMean<axes=[2], keepdims=0>(all)"


@pytest.mark.parametrize("batch", [2, 0], ids=["fixed batch", "squeezed batch"])
@pytest.mark.slow
def test_the_exported_file_takes_any_number_of_images(opened, onnx_file, tmp_path, batch):
    if batch:
        weights = {"dims": [batch, 3, 256], "token": np.zeros((batch, 3, 1)), "w": [[10 * 257 / 256]] * 3, "b": [-11.7]}
        model = onnx_file(
            f"(float[{batch},3,16,16] x) => (float[{batch},1] y)", f"{TOKENS} y = Gemm(means, w, b)", **weights
        )
        assert opened(model).network.differentiable
    else:
        body = "pooled = GlobalAveragePool(x) means = Squeeze(pooled) z = MatMul(means, w) y = Add(z, b)"
        model = onnx_file("(float[N,3,16,16] x) => (float[N,2] y)", body, w=[[0, 10]] * 3, b=[0, -11.7])
    opened(model, start=run)
    explainer = Explainer(max(tmp_path.glob("run*")))
    for count in (1, 2, 5):
        expected = 1 / (1 + np.exp(-LOGITS[:count]))
        assert explainer.explain(X[:count]).before[:, 0] == pytest.approx(expected, abs=1e-3)
        assert explainer.predict(X[:count])[:, 0] == pytest.approx(expected, abs=1e-3)


def test_a_module_that_squeezes_takes_one_image(opened):
    classifier = opened(
        lambda x: torch.cat([0 * brightness(x), brightness(x)], 1).squeeze().softmax(1), returns="probabilities"
    )
    assert log_odds(classifier, X[:1]) == pytest.approx(LOGITS[:1, None], abs=1e-3)


def in_colour():
    """Class 1 is redder, and blue goes with it a little."""
    x = np.random.default_rng(0).integers(0, 20, (200, 16, 16, 3)) + np.random.default_rng(1).integers(
        40, 120, (200, 1, 1, 3)
    )
    return np.uint8(x + Y[:, None, None, None] * [100, 0, 25])


@pytest.mark.parametrize(
    ("model", "x", "settings", "advice"),
    [
        (brightness, X, {"pixel_range": "0,255"}, r"pixel_range=0,1\b"),
        (brightness, X, {"mean": 0.09}, r"mean=0\b"),
        (lambda x: 9 * x.mean((1, 2, 3)) + 2.4, X, {"mean": 0.5}, r"pixel_range=-1,1|mean=0\.485"),
        (lambda x: 30 * x[:, 2].mean((1, 2)) - 16.5, in_colour(), {}, "channel_order=bgr"),
        (lambda x: x.sum((1, 2, 3)) * (30 / 768) - 11.7, X, {"size": 18}, "size=16,16"),
    ],
    ids=["range", "mean", "normalisation", "colours", "size"],
)
def test_a_preprocessing_that_is_clearly_better_stops_the_run(opened, model, x, settings, advice):
    with pytest.raises(UserError, match=rf"clearly better .* classifier\.({advice})"):
        opened(model, x=x, **settings)


def test_a_mediocre_classifier_that_is_read_rightly_passes_and_its_reading_is_shown(opened, capsys):
    opened(brightness, y=np.where(np.arange(200) % 10 < 2, 1 - Y, Y))
    output = capsys.readouterr().out
    assert "Preprocessing: pixel_range=0,1 mean=0 std=1 size=16,16 channels=3 channel_order=rgb" in output
    assert "Classes: negative, positive" in output and "balanced accuracy 8" in output
