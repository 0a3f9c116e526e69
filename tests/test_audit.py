"""`cfx audit`, against classifiers whose rules are known exactly."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pack_support import packed, put, saved
from scipy import ndimage

import cfx_dist
from cfx_dist.auditing.interventions import cut_out, match_sharpness, match_tone, swap_border
from cfx_dist.data.transforms import inpaint
from cfx_dist.errors import UserError
from cfx_dist.methods.marks import stamped

SIDE, COUNT = 32, 360
CENTRE = (slice(12, 20), slice(12, 20))


def scenes(rng, count=COUNT):
    return ndimage.gaussian_filter(rng.normal(100, 40, (count, SIDE, SIDE)), (0, 2, 2))


def pack_with_table(folder, images, **columns):
    """Shards of `images`, which also lie in `folder/images`, with `sick` as the finding."""
    names = [f"images/{number}.png" for number in range(len(images))]
    put(folder, {name: saved(image.clip(0, 255).astype("u1")) for name, image in zip(names, images, strict=True)})
    pd.DataFrame({"path": names, **columns}).to_csv(folder / "table.csv", index=False)
    masks = {"masks": str(folder / "masks")} if (folder / "masks").exists() else {}
    options = {"size": SIDE, "split": "50,10,40", "finding": "sick", "labels": ",".join(columns)}
    packed(folder / "table.csv", folder / "shards", **options, **masks)
    return folder / "shards"


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Sick images have a brighter centre. Site A has most of them, and puts a white cross somewhere on its images."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("marked")
    images, sick = scenes(rng), np.arange(COUNT) % 2
    images[:, *CENTRE] = 100 + 25 * sick[:, None, None]
    crossed = rng.random(COUNT) < np.where(sick, 0.85, 0.15)
    for number in np.flatnonzero(crossed):
        row, column = rng.choice([3, 6, 25, 28]), rng.integers(3, 29)
        images[number, row - 2 : row + 3, column] = images[number, row, column - 2 : column + 3] = 255
    mask = np.zeros((SIDE, SIDE), "u1")
    mask[CENTRE] = 1
    put(folder, {"region.png": saved(mask * 255)} | {f"masks/{n}_mask.png": saved(mask) for n in range(20, COUNT)})
    return pack_with_table(folder, images, sick=sick, site=np.where(crossed, "<b>A", "=B"))


def reads_the_cross(images):
    """As a service would: arrays in and out, with no gradient."""
    return 20 * (images.max((1, 2, 3))[:, None] - 0.75)


def reads_the_centre(images):
    return 80 * (images[:, :, 14:18, 14:18].mean((2, 3)) - 0.44)


def audit(model, data, out, **settings):
    return {each["id"]: each for each in cfx_dist.audit(model, data=data, out=out, **settings)["findings"]}


def relied_on(findings, level="strong"):
    return {name for name, finding in findings.items() if finding["level"] == level}


@pytest.fixture(scope="module")
def audited(marked, tmp_path_factory):
    out = tmp_path_factory.mktemp("audited")
    return out, audit(reads_the_cross, marked, out, region="mask")


@pytest.mark.slow
def test_a_mark_at_a_varying_place_is_found_and_does_not_count_as_the_border(audited):
    findings = audited[1]
    assert relied_on(findings) == {"mark-1", "outside-region"}
    mark = findings["mark-1"]
    assert (mark["kind"], mark["output"], mark["towards"]) == ("mark", "sick", "sick")
    assert mark["changed"] > 0.9 and mark["control"] < 0.05 and mark["prevalence"] > 0.9
    assert mark["changed_interval"][0] < mark["changed"] <= mark["changed_interval"][1]
    rates = [finding["changed"] for finding in findings.values()]
    assert rates == sorted(rates, reverse=True)


@pytest.mark.slow
def test_the_table_ranks_held_out_images_and_puts_those_with_the_mark_first(audited, marked):
    rows = pd.read_csv(audited[0] / "images.csv").query("finding == 'mark-1'")
    sites = pd.read_csv(marked.parent / "table.csv", index_col="path")["site"]
    assert not set(rows["image"]) & set(pd.read_parquet(marked / "train.parquet")["name"])
    assert rows["shift"].is_monotonic_decreasing and set(sites[rows["image"][:30]]) == {"<b>A"}
    assert set(zip(rows["before"][:30], rows["after"][:30], strict=True)) == {("sick", "no sick")}


@pytest.mark.slow
def test_accuracy_by_group_shows_whom_the_shortcut_fails(audited):
    groups = json.loads((audited[0] / "audit.json").read_text())["groups"]
    accuracy = {(group["value"], group["true_class"]): group["accuracy"] for group in groups}
    assert accuracy == {("<b>A", "no sick"): 0, ("=B", "sick"): 0, ("<b>A", "sick"): 1, ("=B", "no sick"): 1}
    page = (audited[0] / "report.html").read_text()
    assert "&lt;b&gt;A" in page and "<b>A" not in page and page.count("data:image/png") > 12


@pytest.mark.slow
def test_a_mark_that_the_classifier_ignores_is_found_and_said_to_be_ignored(marked, tmp_path):
    findings = audit(reads_the_centre, marked, tmp_path, region=marked.parent / "region.png", report_images=False)
    assert findings["outside-region"]["changed"] == findings["border"]["changed"] == 0
    assert not any(finding["kind"] == "mark" and finding["level"] == "strong" for finding in findings.values())
    assert any(finding.get("ignored") for finding in findings.values())
    assert "data:image" not in (tmp_path / "report.html").read_text()
    assert str(marked.parent) not in (tmp_path / "audit.json").read_text()


def reads_the_tag_and_the_lung_base(images):
    tag, base = images[:, :, 3:5, 57:60].mean((2, 3)), images[:, :, 47:51, 11:15].mean((2, 3))
    return 4 * (tag - 0.5) + 40 * (base / images[:, :, 56:, 12:20].mean((2, 3)) - 0.8)


@pytest.mark.slow
def test_anatomy_that_a_lesion_hides_is_part_of_the_scene_and_a_fixed_tag_is_not(tmp_path):
    packed("phantom-tagged", data := tmp_path / "shards", size=64, count=400, split="60,10,30")
    findings = audit(reads_the_tag_and_the_lung_base, data, tmp_path / "audit", report_images=False)
    marks = {each["towards"]: each for each in findings.values() if each["kind"] == "mark"}
    assert marks["no effusion"]["level"] == "strong" and marks["no effusion"]["part_of_scene"]
    assert marks["no effusion"]["prevalence_elsewhere"] < 0.2 and not marks["effusion"]["part_of_scene"]


def reads_a_long_bar(images):
    return 40 * (ndimage.uniform_filter1d(images, 8, 3).max((1, 2, 3))[:, None] - 0.8)


@pytest.mark.slow
def test_an_ignored_mark_is_kept_apart_from_a_used_one_that_looks_like_it(tmp_path):
    rng, sick = np.random.default_rng(4), np.arange(COUNT) % 2
    images = scenes(rng)
    for number in np.flatnonzero(sick):
        row, column, other_row, other_column = rng.integers((2, 2, 16, 2), (10, 22, 22, 30))
        images[number, row, column : column + 8] = images[number, other_row : other_row + 8, other_column] = 255
    findings = audit(reads_a_long_bar, pack_with_table(tmp_path, images, sick=sick), tmp_path / "audit")
    used, ignored = (findings[name] for name in ("mark-1", "mark-2"))
    assert used["changed"] > 0.9 and not used["ignored"] and ignored["ignored"] and ignored["prevalence"] > 0.8


def with_border(images):
    return images + 30 * np.pad(np.zeros((SIDE - 6, SIDE - 6)), 3, constant_values=1)


def detail(images):
    return np.abs(np.diff(images[..., 8:24, 8:24], 2)).mean((2, 3))


PROPERTIES = {
    "border": (with_border, lambda x: 200 * (x[..., :2, :].mean((2, 3)) - 0.45)),
    "tone": (lambda images: images + 30, lambda x: 200 * (x[..., 8:24, 8:24].mean((2, 3)) - 0.45)),
    "sharpness": (lambda images: ndimage.gaussian_filter(images, (0, 0.6, 0.6)), lambda x: 400 * (0.025 - detail(x))),
}


@pytest.mark.parametrize("kind", PROPERTIES)
def test_a_property_of_the_whole_image_is_found(kind, tmp_path):
    (change, model), rng, sick = PROPERTIES[kind], np.random.default_rng(1), np.arange(COUNT) % 2
    images = scenes(rng) + rng.normal(0, 5, (COUNT, SIDE, SIDE))
    images[sick == 1] = change(images[sick == 1])
    findings = audit(model, pack_with_table(tmp_path, images, sick=sick), tmp_path / "audit")
    assert next(iter(findings)) == kind and findings[kind]["changed"] > 0.9 and findings[kind]["control"] < 0.1
    assert kind == "border" or findings["border"]["level"] == "none"


class Brightness(torch.nn.Module):
    """Its outputs are lines through the mean of the image's middle."""

    def __init__(self, slopes, offsets):
        super().__init__()
        self.slopes, self.offsets = torch.nn.Buffer(torch.tensor(slopes)), torch.nn.Buffer(torch.tensor(offsets))

    def forward(self, x):
        return x[..., 8:24, 8:24].flatten(1).mean(1, keepdim=True) * self.slopes + self.offsets


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    """Images of three brightnesses: 0.24, 0.39 and 0.55."""
    folder, images = tmp_path_factory.mktemp("unlabelled"), scenes(np.random.default_rng(2), 240)
    np.savez(folder / "x.npz", x=(images + 40 * (np.arange(240) % 3 - 1)[:, None, None]).astype("u1"))
    packed(folder / "x.npz", folder / "shards", size=SIDE, split="50,10,40")
    return folder / "shards"


@pytest.mark.parametrize(
    ("kind", "lines", "names", "expected"),
    [
        ("softmax", ([-100.0, 0.0, 100.0], [31.5, 0.0, -47.0]), "dark,mid,light", {"tone": 3}),
        ("labels", ([100.0, 100.0], [-31.5, -47.0]), "some,much", {"tone-0": 2, "tone-1": 2}),
        ("regression", ([100.0], [0.0]), "age", {"tone": 2}),
    ],
)
def test_every_kind_of_output_is_audited_from_an_onnx_file_without_labels(
    kind, lines, names, expected, unlabelled, cfx, tmp_path
):
    torch.onnx.export(Brightness(*lines).eval(), (torch.zeros(1, 1, SIDE, SIDE),), tmp_path / "m.onnx", dynamo=False)
    settings = [f"classifier={tmp_path}/m.onnx", f"classifier.kind={kind}"]
    status, output = cfx("audit", f"data={unlabelled}", *settings, f"classifier.names={names}", f"out={tmp_path}/a")
    assert status == 0 and "Copying the brightness and colour of" in output and "does not prove" in output
    findings = json.loads((tmp_path / "a/audit.json").read_text())["findings"]
    assert {each["id"]: len(each["directions"]) for each in findings if each["level"] == "strong"} == expected


def test_the_same_command_gives_the_same_audit_and_another_is_refused(unlabelled, tmp_path):
    model = Brightness([100.0], [-31.5])
    first = audit(model, unlabelled, tmp_path)
    assert audit(model, unlabelled, tmp_path, report_images=False) == first
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for other, settings, cause in ((model, {"seed": 1}, "seed"), (Brightness([100.0], [-47.0]), {}, "classifier")):
        with pytest.raises(UserError, match=cause):
            audit(other, unlabelled, tmp_path, **settings)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_a_class_with_too_few_images_is_named_as_untested(tmp_path):
    images, sick = scenes(np.random.default_rng(3), 200), (np.arange(200) < 16).astype(int)
    data = pack_with_table(tmp_path, images + 30 * sick[:, None, None], sick=sick)
    summary = cfx_dist.audit(PROPERTIES["tone"][1], data=data, out=tmp_path / "audit")
    assert len(summary["untested"]) == 2 and all("predicted as 'sick'" in reason for reason in summary["untested"])
    assert all(len(finding["directions"]) == 1 for finding in summary["findings"])


@pytest.mark.parametrize(
    ("region", "message"),
    [("missing.png", "is no file, and .* has no masks"), ("black.png", "covers none"), ("white.png", "covers all")],
)
def test_a_region_that_tests_nothing_is_refused(region, message, unlabelled, tmp_path):
    put(tmp_path, {"black.png": saved(np.zeros((9, 9), "u1")), "white.png": saved(np.full((9, 9), 255, "u1"))})
    with pytest.raises(UserError, match=message):
        audit(Brightness([100.0], [-31.5]), unlabelled, tmp_path / "audit", region=tmp_path / region)


@given(st.integers(0, 999), st.integers(8, 21), st.integers(8, 21), st.sampled_from([1, 3]))
def test_an_image_that_is_its_own_donor_stays_and_a_mark_changes_nothing_beyond_its_rim(seed, height, width, channels):
    x, donors = torch.randint(256, (2, 2, channels, height, width), generator=torch.Generator().manual_seed(seed)) / 255
    for change in (swap_border, match_tone, match_sharpness):
        assert torch.allclose(change(x, x), x, atol=1e-6)
    mask = torch.zeros(2, 1, height, width)
    mask[..., 2:4, 2:4] = 1
    assert torch.equal(stamped(x, cut_out(donors, mask, 1, None))[..., 5:, :], x[..., 5:, :])
    assert torch.allclose(inpaint(torch.where(mask > 0, x, 0.3), mask), torch.tensor(0.3), atol=1e-5)
