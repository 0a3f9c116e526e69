"""Search spaces: which settings a sweep varies, and over what."""

from pathlib import Path

from cfx_dist.config.commands import Dimension
from cfx_dist.config.recipes import packaged, read_yaml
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
    for key, values in read_yaml(file).items():
        if key in _FIXED:
            raise UserError(f"{file}: '{key}' is the same for every trial. Set it on the command line.")
        if key not in settings.dotted_keys():
            raise UserError(
                f"{file}: `{settings.method}` has no setting '{key}'. {suggest(key, settings.dotted_keys())}"
            )
        try:
            space[key] = Dimension.parse(values if isinstance(values, dict) else {"choices": values})
        except UserError as error:
            raise UserError(f"{file}: {key}: {error}") from None
    if not space:
        raise UserError(f"{file} varies nothing. Add a line such as `gate_weight: {{low: 0.05, high: 1}}`.")
    return space
