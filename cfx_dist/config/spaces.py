"""Search spaces: which settings a sweep varies, and over what."""

import math
from pathlib import Path
from typing import Any

from cfx_dist.config.commands import Dimension
from cfx_dist.config.recipes import build_settings, packaged, read_yaml
from cfx_dist.config.run import RunSettings
from cfx_dist.errors import UserError, suggest
from cfx_dist.storage import Location

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package, and a checkout beside it.
_FOLDERS = (_PACKAGE / "tune_spaces", _PACKAGE.parent / "tune_spaces")
_FIXED = ("method", "out", "workers", "gpus_per_worker", "cpus_per_worker")


def load_space(name: str, settings: RunSettings) -> dict[str, Dimension]:
    known = packaged(next(filter(Path.exists, _FOLDERS)))
    file = Location.of(name)
    if not file.exists() or file.is_dir():
        short = name.removeprefix("tune_spaces/").removesuffix(".yaml")
        if short not in known:
            raise UserError(f"'{name}' is neither a YAML file nor a packaged search space. {suggest(short, known)}")
        file = Location.of(known[short])
    space = {}
    for given, values in read_yaml(file).items():
        key = "classifier.path" if given == "classifier" else given
        if key in _FIXED:
            raise UserError(f"{file}: '{key}' is the same for every trial. Set it on the command line.")
        if key not in settings.dotted_keys():
            raise UserError(
                f"{file}: `{settings.method}` has no setting '{key}'. {suggest(key, settings.dotted_keys())}"
            )
        try:
            space[key] = _dimension(key, values, settings)
        except UserError as error:
            raise UserError(f"{file}: {key}: {error}") from None
    if not space:
        raise UserError(f"{file} varies nothing. Add a line such as `gate_weight: {{low: 0.05, high: 1}}`.")
    return space


def _dimension(key: str, values: Any, settings: RunSettings) -> Dimension:
    """Its choices are text, as on the command line. Values that the setting refuses are refused now."""
    dimension = Dimension.parse(values if isinstance(values, dict) else {"choices": values})
    tried: list[Any]
    if dimension.choices is not None:
        tried = [",".join(map(str, each)) if isinstance(each, list) else str(each) for each in dimension.choices]
        dimension = dimension.but(choices=tried)
    else:
        assert dimension.low is not None and dimension.high is not None
        tried = [dimension.low, dimension.high]
        if not takes_fractions(key, dimension, settings):
            tried.append(min(dimension.low + 1, dimension.high))
    for value in tried:
        build_settings(settings.model_dump(), {key: value})
    return dimension


def takes_fractions(key: str, dimension: Dimension, settings: RunSettings) -> bool:
    """Whether a range stands for all numbers between its ends, and not only for the whole ones."""
    assert dimension.low is not None and dimension.high is not None
    try:
        build_settings(settings.model_dump(), {key: dimension.low + (dimension.high - dimension.low) / math.pi})
    except UserError:
        return False
    return True
