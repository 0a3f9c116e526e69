"""The commands and links in the README and the manual are real."""

import re
import shlex
from pathlib import Path

import pytest

from cfx_dist.cli import app
from cfx_dist.config.commands import SweepSettings
from cfx_dist.config.recipes import load_settings, parse_overrides
from cfx_dist.config.spaces import load_space

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands():
    for page in PAGES:
        for line in page.read_text(encoding="utf-8").replace("\\\n", " ").splitlines():
            if found := re.match(r"\s*(?:ray job submit .* -- +)?cfx (.*)", line):
                yield found[1]


@pytest.mark.parametrize("command", sorted(set(commands())))
def test_a_command_has_only_options_and_settings_that_exist(command):
    name, *words = shlex.split(command, comments=True)
    function, bound, _ = app.parse_args([name, *words], exit_on_error=False)
    assert function.__name__ == name
    if name in ("train", "tune") and not words[0].endswith(".yaml"):
        overrides = parse_overrides(bound.args[2 if name == "tune" else 1 :])
        SweepSettings.parse({key: overrides.pop(key) for key in SweepSettings.model_fields if key in overrides})
        settings = load_settings(words[0], overrides)
        assert name == "train" or load_space(words[1], settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
