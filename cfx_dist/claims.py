"""Whose an output folder is. A command records what it was asked, and a later one goes on only if it asks the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cfx_dist.checksums import read_record, write_record
from cfx_dist.errors import DamagedFileError, UserError
from cfx_dist.storage import Location, is_stray

ELSEWHERE = "Choose another folder, or delete this one first."


@dataclass(frozen=True)
class Claim:
    """The file by which one kind of command knows its folders. Hold the folder's lock while reading or writing it."""

    file: str
    holds: str  # for messages
    version: int
    keys: tuple[str, ...]  # that every version has

    def read(self, out: Location) -> dict[str, Any]:
        """A record without a version is of version 1."""
        fix = "Restore it from a copy, or delete the folder and run its command again."
        record = {"format_version": 1} | read_record(out / self.file, fix, self.keys)
        if record["format_version"] > self.version:
            raise UserError(f"{out} was written by a newer cfx-dist. Upgrade cfx-dist to use it.")
        return record

    def earlier(self, out: Location) -> dict[str, Any] | None:
        """What an earlier command recorded, or None if `out` is new or empty."""
        if (out / self.file).exists():
            return self.read(out)
        if not all(map(is_stray, out.files())):
            raise UserError(f"{out} holds files that are not {self.holds}. Choose a new or empty folder.")
        return None

    def write(self, out: Location, record: Mapping[str, Any]) -> None:
        write_record(out / self.file, {**record, "format_version": self.version})

    def refuse(self, out: Location, differences: Sequence[str]) -> None:
        if differences:
            raise UserError(
                f"{out} holds {self.holds} that differs in {', '.join(differences)}. "
                f"Repeat its command to go on with it. Otherwise: {ELSEWHERE.lower()}"
            )


PACK = Claim("pack.json", "packed data", 2, ("settings", "source", "data"))
RUN = Claim("inputs.json", "a run", 2, ("fingerprints",))
SWEEP = Claim("sweep.json", "a sweep", 2, ("space", "method", "data"))
EXPLAIN = Claim("request.json", "a set of counterfactuals", 2, ("model", "target"))
COMPARISON = "comparison.json"


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """A key that `stored` lacks counts as None, so a new setting with that default changes nothing for old folders."""
    changed = (key for key in wanted if stored.get(key) != wanted[key])
    return [f"{key} ({stored.get(key)} there, {wanted[key]} here)" for key in changed]


def other_contents(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The same for fingerprints, which say nothing to a reader."""
    return [f"{key} (other contents)" for key in wanted if stored.get(key) != wanted[key]]


def is_claim(file: Location) -> bool:
    """Whether `file` marks its folder as one that cfx-dist wrote. A user's own file may have the same name."""
    if file.name == COMPARISON:
        return (file.parent / "scores.json").exists()
    try:
        return any(claim.read(file.parent) for claim in (PACK, RUN, SWEEP, EXPLAIN) if claim.file == file.name)
    except DamagedFileError:
        return False
