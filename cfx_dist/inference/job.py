"""A whole `cfx explain`: claims the output folder, does the chunks that are left, and joins their results."""

import csv
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from cfx_dist import console
from cfx_dist.classifiers.runtime import usable_cores
from cfx_dist.config.commands import ExplainSettings
from cfx_dist.data.decoding import ahead
from cfx_dist.errors import UserError
from cfx_dist.inference.batch import COLUMNS, ChunkExplainer, part_file
from cfx_dist.inference.explainer import model_file
from cfx_dist.inference.sources import Chunk, find_chunks
from cfx_dist.storage import Location

REQUEST, RESULTS = "request.json", "results.csv"
_MAY_CHANGE = {"skip_damaged", "classifier", "device", "workers"}


class Job:
    def __init__(self, model: str, inputs: Sequence[str], out: str, options: ExplainSettings) -> None:
        self.model, self.out, self.options = model_file(model), Location.of(out), options
        self.inputs = [Location.of(place) for place in inputs]
        self.chunks, self.fingerprint = find_chunks(self.inputs, options.split, self.out)
        cores = usable_cores()
        # A thread for each chunk overlaps decoding, inference and writing.
        self.threads = min(cores, len(self.chunks))
        self.explainer = ChunkExplainer(self.model, self.out, options, cores // self.threads)
        verdict = self.explainer.card.scores.get("verdict", "trustworthy")
        if verdict != "trustworthy":
            console.say(f"This model's verdict is '{verdict}'. Read its report before you rely on the pictures.")

    def claim(self) -> list[Chunk]:
        """The chunks that are left to do."""
        request = {"model": hashlib.sha256(self.model.read()).hexdigest(), "input": self.fingerprint}
        request |= self.options.model_dump(exclude=_MAY_CHANGE)
        if (self.out / REQUEST).exists():
            stored = (self.out / REQUEST).read_json()
            if changed := [key for key in request if stored.get(key) != request[key]]:
                raise UserError(f"{self.out} holds results for another {' and '.join(changed)}. Choose another --out.")
        elif self.out.exists() and (not self.out.is_dir() or self.out.files()):
            raise UserError(f"{self.out} holds other files. Choose a new or empty --out.")
        else:
            (self.out / REQUEST).write(json.dumps(request, indent=1))
        if (self.out / RESULTS).exists():
            return []
        done = set((self.out / ".parts").files())
        return [chunk for chunk in self.chunks if part_file(self.out, chunk).name not in done]

    def here(self, chunks: list[Chunk]) -> Iterator[int]:
        return ahead(self.explainer, chunks, self.threads)

    def follow(self, chunks: list[Chunk], counts: Iterator[int]) -> None:
        """Show progress as `counts` of finished images come in."""
        total = sum(len(chunk.names) for chunk in self.chunks)
        done = total - sum(len(chunk.names) for chunk in chunks)
        if done:
            console.say(f"Resuming: {done:,} of {total:,} images are done.")
        for count in counts:
            done += count
            console.progress("Explaining", done, total)

    def finish(self) -> None:
        if not (self.out / RESULTS).exists():
            with (self.out / RESULTS).writing() as stream:
                stream.write(",".join(COLUMNS).encode() + b"\r\n")
                for chunk in self.chunks:
                    stream.write(part_file(self.out, chunk).read())
        (self.out / ".parts").delete()
        with (self.out / RESULTS).open() as stream:
            rows = csv.DictReader(io.TextIOWrapper(stream, "utf-8", newline=""))
            counts = Counter(row["status"] for row in rows)
        console.say(
            f"{', '.join(f'{count:,} {status}' for status, count in counts.most_common())}: {self.out / RESULTS}"
        )
