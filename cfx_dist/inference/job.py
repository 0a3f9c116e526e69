"""A whole `cfx explain`: claims the output folder, does the images that are left, and joins their results."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from cfx_dist import claims, console
from cfx_dist.checksums import differing, read_checksums, sha256, write_checksums
from cfx_dist.classifiers.probes import is_same_classifier
from cfx_dist.classifiers.runtime import usable_cores
from cfx_dist.config.commands import ExplainSettings
from cfx_dist.data.decoding import ahead
from cfx_dist.data.discovery import READERS
from cfx_dist.data.intensity import choose_ranges, completed_ranges, describe_ranges
from cfx_dist.data.manifest import PixelRanges
from cfx_dist.inference.batch import COLUMNS, FOLDERS, ChunkExplainer
from cfx_dist.inference.explainer import model_file
from cfx_dist.inference.parts import PARTS, Part, read_part, whole_parts, write_part
from cfx_dist.inference.sources import Chunk, find_inputs
from cfx_dist.locks import locked
from cfx_dist.storage import Location

RESULTS = "results.csv"
_MAY_CHANGE = {"skip_damaged", "classifier", "device", "workers"}


class Job:
    def __init__(self, model: str, inputs: Sequence[str], out: str, options: ExplainSettings) -> None:
        self.model, self.out, self.options = model_file(model), Location.of(out), options
        self.places = [Location.of(place) for place in inputs]
        self.inputs = find_inputs(self.places, options.split)
        cores = usable_cores()
        # A thread for each chunk overlaps decoding, inference and writing.
        self.threads = min(cores, len(self.inputs.chunks))
        self.explainer = ChunkExplainer(self.model, self.out, options, cores // self.threads)
        self.card = self.explainer.card
        if packed := self.inputs.packed:
            self.card.require_packed_alike(packed.manifest, packed.folder)
        if (verdict := self.card.scores.get("verdict", "trustworthy")) != "trustworthy":
            console.say(
                f"The verdict on this model's counterfactuals is '{verdict}'. Read its report before you use them."
            )

    def run(self, explain: Callable[[list[Chunk]], Iterator[int]] | None = None) -> None:
        """`explain` does chunks, and yields how many images it has finished. By default, this process does them."""
        with locked(self.out) as confirm_lock:
            chunks = self._claim()
            total = sum(len(chunk.names) for chunk in self.inputs.chunks)
            if done := total - sum(len(chunk.names) for chunk in chunks):
                console.say(f"Resuming: {done:,} of {total:,} images are done.")
            for count in explain(chunks) if explain and chunks else ahead(self.explainer, chunks, self.threads):
                done += count
                console.progress("Explaining", done, total)
            confirm_lock()
            self._write_results()

    def _claim(self) -> list[Chunk]:
        """The chunks that are left to do."""
        options, probe = self.options.model_dump(exclude=_MAY_CHANGE), self.explainer.explainer.engine.probe
        model = {"model": self.model.sha256()}
        if stored := claims.EXPLAIN.earlier(self.out):
            if not (self.out / PARTS).files():  # An image outside the range may have stopped it, before any result.
                stored = {key: value for key, value in stored.items() if key != "pixel_ranges"}
                stored["pixel_range"] = self.options.pixel_range
            contents = model | ({"input": self.inputs.listing} if stored["format_version"] == 1 else {})
            changes = claims.differences(stored, options) + claims.other_contents(stored, contents)
            changes += [] if is_same_classifier(stored.get("probe"), probe) else ["classifier (other predictions)"]
            claims.EXPLAIN.refuse(self.out, changes)
        if stored and "pixel_ranges" in stored:
            ranges = stored["pixel_ranges"] and PixelRanges.model_validate(stored["pixel_ranges"])
        else:
            ranges = self._pixel_ranges()
            request = model | options | {"probe": probe, "pixel_ranges": ranges and ranges.model_dump()}
            claims.EXPLAIN.write(self.out, request)
        self.explainer.pixel_ranges = ranges
        if not stored:
            return self.inputs.chunks
        done = self._done()
        chunks = [left for chunk in self.inputs.chunks if (left := chunk.without(done)).names]
        self._clear_pictures(chunks)
        return chunks

    def _pixel_ranges(self) -> PixelRanges | None:
        own = self.card.pixel_ranges
        if self.options.pixel_range:
            return choose_ranges([], self.options.pixel_range)
        if own is None or own.given:
            return own
        ranges = completed_ranges(own, self.inputs.extents())
        for note in describe_ranges(ranges) if ranges != own else ():
            console.say(note)
        return ranges

    def _done(self) -> set[str]:
        """The images whose results are whole. Results are never replaced by those of an image with other content."""
        places = {chunk.key(n): (chunk, n) for chunk in self.inputs.chunks for n in range(len(chunk.names))}

        def checked(named: tuple[str, Part]) -> tuple[str, list[str], list[str], int]:
            name, part = named
            read = {key: entry for key, entry in part.items() if entry["content"]}
            other = [k for k in read if k not in places or places[k][0].content(places[k][1]) != read[k]["content"]]
            return name, other, [key for key in read if not differing(self.out, read[key]["pictures"])], len(part)

        outcomes = list(ahead(checked, whole_parts(self.out), READERS))
        if other := sorted(key for _, keys, _, _ in outcomes for key in keys):
            claims.EXPLAIN.refuse(self.out, [f"input ({len(other):,} images are changed or gone, such as {other[0]})"])
        for name, _, whole, count in outcomes:
            if not whole:
                (self.out / PARTS / name).delete()
            elif len(whole) < count:
                part = read_part(self.out, name)
                write_part(self.out, {key: part[key] for key in whole}, name)
        return {key for _, _, whole, _ in outcomes for key in whole}

    def _clear_pictures(self, chunks: list[Chunk]) -> None:
        """An image that is explained again may now reach its target, or miss it."""
        for folder in FOLDERS.values() if chunks else ():
            there = set((self.out / folder).files())
            for file in (file for chunk in chunks for file in self.explainer.files_of(chunk) if file in there):
                (self.out / folder / file).delete()

    def _write_results(self) -> None:
        file, counts = self.out / RESULTS, Counter[str]()
        ours = not file.exists() or file.has_sha256((read_checksums(self.out) or {}).get(RESULTS))
        edited = b"" if ours else file.read()
        aside = self.out / f"results.{sha256(edited)[:8]}.csv"
        if edited:
            aside.write(edited)
        homes = {key: name for name, part in whole_parts(self.out) for key in part}
        part_called = lru_cache(8)(partial(read_part, self.out))
        with file.writing() as stream:
            stream.write(",".join(COLUMNS).encode() + b"\r\n")
            for chunk in self.inputs.chunks:
                keys, text = map(chunk.key, range(len(chunk.names))), io.StringIO()
                rows = [row for key in keys for row in part_called(homes.get(key, "lost.json"))[key]["rows"]]
                csv.DictWriter(text, COLUMNS).writerows(rows)
                stream.write(text.getvalue().encode())
                counts.update(row["status"] for row in rows)
        write_checksums(self.out, [RESULTS])
        if edited and file.has_sha256(sha256(edited)):
            aside.delete()
        elif edited:
            console.say(f"{RESULTS} had been changed, and that version is now {aside.name}.")
        console.say(f"{', '.join(f'{count:,} {status}' for status, count in counts.most_common())}: {file}")
