"""`cfx pack --masks`."""

import numpy as np
import pytest
from pack_support import files_of, flat, packed, put, saved
from PIL import Image

from cfx_dist.data.dataset import Split
from cfx_dist.data.manifest import SPLITS
from cfx_dist.errors import DamagedFileError, UserError

IMAGES = {f"{'ab'[number % 2]}/scan_{number}.png": flat(number) for number in range(8)}


def stripe(number, side=8):
    return np.tile((np.arange(side) * 8 // side == number)[:, None], side)


def masks_in(out):
    splits = [Split.open(out, name) for name in SPLITS]
    return {
        name: mask
        for split in splits
        for name, mask in zip(split.names(), split.regions("mask", np.arange(len(split))), strict=True)
    }


FORMS = {
    "0 and 255": lambda n: (f"scan_{n}.png", saved(stripe(n).astype("u1") * 255)),
    "0 and 1, with an ending": lambda n: (f"SCAN_{n}_mask.png", saved(stripe(n).astype("u1"))),
    "1 bit, in sub-folders": lambda n: (f"{'ab'[n % 2]}/scan_{n}.png", saved(stripe(n))),
    "16 bits": lambda n: (f"scan_{n}.tif", saved(stripe(n).astype("u2"), "TIFF")),
    "a larger JPEG": lambda n: (f"scan_{n}.jpg", saved(stripe(n, 72).astype("u1") * 255, "JPEG")),
    "red": lambda n: (f"scan_{n}.png", saved((stripe(n)[..., None] * [128, 0, 0]).astype("u1"))),
    "a transparent layer": lambda n: (
        f"scan_{n}.png",
        saved(Image.fromarray(np.where(stripe(n)[..., None], 255, [255, 255, 255, 0]).astype("u1"))),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_image_gets_its_own_mask_however_that_was_saved(form, tmp_path):
    masks = put(tmp_path / "masks", dict(FORMS[form](number) for number in range(7)))
    packed(put(tmp_path / "images", IMAGES), tmp_path / "out", masks=str(masks))
    found = masks_in(tmp_path / "out")
    for number, name in enumerate(IMAGES):
        assert np.array_equal(found[name], stripe(number) & (number < 7))


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        (IMAGES, ["other.png"], "no file in .* is named after an image"),
        (IMAGES, ["scan_0.png", "scan_0_mask.png"], "would belong to the same image"),
        (IMAGES | {"b/scan_0.png": flat(99)}, ["scan_0.png"], "fits both a/scan_0.png and b/scan_0.png"),
        (IMAGES, [], "is not a folder"),
    ],
)
def test_masks_that_cannot_be_matched_are_refused(images, masks, message, tmp_path):
    put(tmp_path / "masks", dict.fromkeys(masks, flat(1)))
    with pytest.raises(UserError, match=message):
        packed(put(tmp_path / "images", images), tmp_path / "out", masks=str(tmp_path / "masks"))
    assert not (tmp_path / "out").exists()


def test_a_changed_mask_is_noticed_and_damaged_masks_are_packed_again(tmp_path):
    masks, out = put(tmp_path / "masks", dict(FORMS["0 and 255"](number) for number in range(8))), tmp_path / "out"
    packed(images := put(tmp_path / "images", IMAGES), out, masks=str(masks))
    before = files_of(out)
    (out / "train.regions.npz").write_bytes(b"torn")
    with pytest.raises(DamagedFileError):
        masks_in(out)
    packed(images, out, masks=str(masks))
    assert files_of(out) == before
    with pytest.raises(UserError, match="its images or labels"):
        packed(images, out, masks=str(put(masks, {"scan_0.png": flat(255)})))
