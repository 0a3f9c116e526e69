"""A run's checkpoints. Each is one file that appears whole or not at all."""

from typing import Any

from cfx_dist import console
from cfx_dist.errors import DamagedFileError
from cfx_dist.methods.base import Tensors
from cfx_dist.storage.location import Location
from cfx_dist.storage.tensors import encode_tensors, load_tensors

KEPT = 2


class Checkpoints:
    def __init__(self, run: Location) -> None:
        self.folder = run / "checkpoints"

    def _newest_first(self) -> list[Location]:
        return [self.folder / name for name in reversed(self.folder.files()) if name.startswith("step-")]

    def save(self, step: int, tensors: Tensors, header: dict[str, Any]) -> None:
        new = self.folder / f"step-{step:09}.safetensors"
        new.write(encode_tensors(tensors, header))
        files = self._newest_first()
        for file in files[: files.index(new)] + files[files.index(new) + KEPT :]:  # Any later one was damaged.
            file.delete()

    def newest_step(self) -> int:
        """By the files' names, without reading one. It is 0 if there is none."""
        return next((int(file.name.removeprefix("step-").partition(".")[0]) for file in self._newest_first()), 0)

    def latest(self) -> tuple[Tensors, dict[str, Any]] | None:
        for file in self._newest_first():
            try:
                tensors, header = load_tensors(file)
                if "progress" in header:
                    return tensors, header
            except DamagedFileError:
                console.say(f"Skipping the damaged checkpoint {file}.")
        return None
