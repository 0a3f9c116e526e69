"""One stored value is one grey level throughout a data set, in packing and in inference."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pack_support import contents, packed, put, saved
from PIL import Image
from support import V1, bright_or_dark

from cfx_dist import Explainer
from cfx_dist.errors import UserError

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def pack_arrays(tmp_path, arrays, **options):
    kind = "TIFF" if arrays[0].dtype.kind == "f" else "PNG"
    source = put(tmp_path / "in", {f"{n}.{kind}": saved(array, kind) for n, array in enumerate(arrays)})
    packed(source, tmp_path / "out", size=16, **options)
    return np.stack(contents(tmp_path / "out").sort_values("name")["values"]).astype(int)


@given(st.sampled_from([10, 12, 14]), st.lists(st.floats(0.2, 1), min_size=5, max_size=5), st.integers(0, 65535))
def test_neither_a_dim_image_nor_a_hot_pixel_changes_a_grey_level(tmp_path_factory, bits, exposures, hot):
    white = 2**bits - 1
    arrays = [(white * exposure * RAMP - n).clip(0).astype("u2") for n, exposure in enumerate([1, *exposures])]
    arrays[1][0, 0] = hot
    expected = (np.stack(arrays) * (255 / white)).clip(0, 255)
    assert np.abs(pack_arrays(tmp_path_factory.mktemp("deep"), arrays) - expected).max() <= 0.51


@pytest.mark.parametrize(("black", "white", "overshoot"), [(0, 1, 0.02), (0, 1, 0.09), (0, 255, 0.09), (-1, 1, 0.05)])
def test_floats_that_overshoot_keep_their_range(tmp_path, black, white, overshoot):
    shares = [(RAMP * (1 + 2 * overshoot) - overshoot) * (1 - n / 100) for n in range(6)]
    found = pack_arrays(tmp_path, [np.float32(black + (white - black) * share) for share in shares])
    assert np.abs(found - 255 * np.clip(shares, 0, 1)).max() <= 0.51


@pytest.mark.parametrize("scale", [3.0, 0.5])
def test_floats_of_no_usual_range_are_not_packed_black(tmp_path, scale):
    assert pack_arrays(tmp_path, [np.float32(scale * RAMP + n / 1e3) for n in range(6)]).max() >= 127


@pytest.mark.parametrize("others", [np.uint16(65535 * RAMP), np.float32(255 * RAMP)], ids=["12 in 16", "floats"])
def test_images_of_two_scales_are_refused_until_the_range_is_named(tmp_path, others):
    dark = (4095 * RAMP if others.dtype == np.uint16 else RAMP).astype(others.dtype)
    arrays = [np.roll(array, n) for n in range(3) for array in (others, dark)]
    with pytest.raises(UserError, match=r"do not seem to share one scale.*--pixel-range"):
        pack_arrays(tmp_path, arrays)
    assert (pack_arrays(tmp_path, arrays, pixel_range=[0, float(dark.max())]).max((1, 2)) == 255).all()


def test_each_array_of_an_npz_is_read_by_its_own_type(tmp_path):
    x = np.arange(30, dtype=np.uint8)[:, None, None] * np.full((8, 8), 8, np.uint8)
    np.savez(tmp_path / "a.npz", x_train=x[:20], x_val=x[20:25].astype(int), x_test=x[25:] / 255)
    packed(tmp_path / "a.npz", tmp_path / "out")
    assert contents(tmp_path / "out")["shade"].tolist() == list(range(0, 240, 8))


@pytest.fixture
def predicted(cfx, tmp_path):
    def explain(model, arrays, *options):
        source = put(tmp_path / "in", {f"{n}.png": saved(array) for n, array in enumerate(arrays)})
        status, output = cfx("explain", model, source, "--out", tmp_path / "out", *options)
        return output if status else pd.read_csv(tmp_path / "out/results.csv")["before"].to_numpy()

    return explain


def test_the_range_travels_with_the_model(small, predicted):
    plain = bright_or_dark(2, channels=1)[0][1, ..., 0]
    marked, dim = plain.astype("u2") * 16, plain.astype("u2") * 4
    marked[0, 0] = 4100
    expected = Explainer(small / "run").predict([plain, plain // 4])[:, 0]
    assert predicted(small / "run", [marked, dim]) == pytest.approx(expected, abs=0.02)
    pictures = [Image.fromarray(marked), Image.fromarray(dim)]
    assert Explainer(small / "run").predict(pictures)[:, 0] == pytest.approx(expected, abs=0.02)


def test_an_image_beyond_the_models_range_is_refused_until_its_own_is_named(small, predicted):
    plain = bright_or_dark(2, channels=1)[0][1, ..., 0]
    assert "0 is black and 4095 is white" in predicted(small / "run", [plain.astype("u2") * 257])
    found = predicted(small / "run", [plain.astype("u2") * 257], "--pixel-range", "0,65535")
    assert found == pytest.approx(Explainer(small / "run").predict([plain])[:, 0], abs=1e-4)


def test_a_model_of_8_bit_data_reads_all_deep_images_by_one_range(generator_run, predicted):
    plain = np.uint8(250 * RAMP)
    found = predicted(generator_run, [plain.astype("u2") * 16, plain.astype("u2") * 4])
    assert found == pytest.approx(Explainer(generator_run).predict([plain, plain // 4])[:, 0], abs=0.02)


def test_a_model_of_format_1_still_scales_each_image_by_itself(predicted):
    plain = np.uint8(255 * RAMP)
    first, second = predicted(V1 / "joint", [np.uint16(plain * (1023 / 255) + 0.5), plain.astype("u2") * 257])
    assert first == second == pytest.approx(Explainer(V1 / "joint").predict([plain])[0, 0], abs=1e-5)


def test_pil_images_are_read_as_their_files_are(small):
    explainer, plain = Explainer(small / "run"), bright_or_dark(2, channels=1)[0][1, ..., 0]
    palette, exif = Image.fromarray(255 - plain).convert("P"), Image.Exif()
    palette.putpalette(np.repeat(np.arange(255, -1, -1, dtype=np.uint8), 3).tobytes())
    exif[0x0112] = 6
    turned = Image.open(io.BytesIO(saved(np.rot90(plain), exif=exif)))
    assert (explainer.fitted([palette, turned])[..., 0] == plain).all()


def test_one_channels_first_image_is_not_taken_for_three(small):
    explainer, three = Explainer(small / "run"), bright_or_dark(3, channels=1)[0][..., 0]
    assert len(explainer.predict(three)) == 3
    with pytest.raises(UserError, match="one colour image or three grey ones"):
        explainer.predict(three[[0, 0, 0]])
    explainer.card.shape = [16, 16, 3]
    with pytest.raises(UserError, match="one colour image or three grey ones"):
        explainer.predict(three)


@pytest.mark.parametrize("options", [{"fit": "crop"}, {"size": 12}, {"pixel_range": "0,9000"}], ids=str)
@pytest.mark.parametrize("command", [["explain"], ["evaluate", "--data"]], ids=lambda words: words[0])
def test_data_that_was_packed_otherwise_than_the_models_is_refused(cfx, small, tmp_path, command, options):
    packed(small / "images", tmp_path / "other", **{"size": 16} | options)
    status, output = cfx(command[0], small / "run", *command[1:], tmp_path / "other", "--out", tmp_path / "out")
    assert status == 2 and "Pack its source again with --size 16x16 --fit stretch" in output


def test_images_that_would_be_nearly_black_in_the_models_range_are_refused(small, predicted):
    eight_bits_in_sixteen = bright_or_dark(2, channels=1)[0][..., 0].astype("u2")
    assert "4095 is white" in predicted(small / "run", eight_bits_in_sixteen)
    with pytest.raises(UserError, match="4095 is white"):
        Explainer(small / "run").predict([Image.fromarray(image) for image in eight_bits_in_sixteen])
    given = predicted(small / "run", eight_bits_in_sixteen, "--pixel-range", "0,255")
    assert given[0] < 0.5 < given[1]
