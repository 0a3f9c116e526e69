"""`cfx explain`: in this process or, on a cluster, on Ray Data with a pool of ONNX Runtime actors."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from cfx_dist.classifiers.functions import anchored_function
from cfx_dist.config.commands import ExplainSettings
from cfx_dist.distributed import cluster
from cfx_dist.distributed.resources import check_storage, plan, supply
from cfx_dist.errors import UserError
from cfx_dist.inference.batch import ChunkExplainer
from cfx_dist.inference.job import Job
from cfx_dist.inference.sources import Chunk
from cfx_dist.storage import Location

MOST_ACTORS = 64


def explain(model: str, inputs: Sequence[str], out: str, options: ExplainSettings) -> None:
    if options.classifier:
        options = options.but(classifier=anchored_function(options.classifier))
    job = Job(model, inputs, out, options)
    if cluster.available() or options.workers:
        with cluster.connected():
            check_storage(job.out, {"MODEL": job.model, "INPUT": job.inputs[0]})
            if chunks := job.claim():
                job.follow(chunks, _on_actors(job, chunks))
    elif chunks := job.claim():
        job.follow(chunks, job.here(chunks))
    job.finish()


class _Actor:
    """Reads, explains and writes whole chunks, so no image passes through Ray and no reader competes for CPUs."""

    def __init__(self, model: Location, out: Location, options: ExplainSettings, threads: int) -> None:
        self.arguments, self.explainer = (model, out, options, threads), None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        chunk = Chunk(int(row["number"]), Location.of(row["root"]), list(row["names"]), row["split"] or None)
        try:
            self.explainer = self.explainer or ChunkExplainer(*self.arguments)  # type: ignore[assignment]
            return {"images": self.explainer(chunk), "problem": ""}  # type: ignore[misc]
        except UserError as error:
            return {"images": 0, "problem": str(error)}


def _on_actors(job: Job, chunks: list[Chunk]) -> Iterator[int]:
    import ray.data

    nodes, options = supply(), job.options
    gpus = {"auto": None, "cpu": 0, "cuda": 1}[options.device]
    demand = plan(options.workers or 1, None, gpus, nodes, copies=1 if options.workers else MOST_ACTORS)
    most = min(options.workers or min(demand.room(nodes), MOST_ACTORS), len(chunks))
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    rows = [{"number": c.number, "root": str(c.root), "names": c.names, "split": c.split or ""} for c in chunks]
    done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        _Actor,
        fn_constructor_args=(job.model, job.out, options, demand.cpus),
        compute=ray.data.ActorPoolStrategy(min_size=most if options.workers else 1, max_size=most, initial_size=most),
        num_cpus=demand.cpus,
        num_gpus=demand.gpus,
    )
    for batch in done.iter_batches(batch_size=None, prefetch_batches=0):
        for problem in filter(None, batch["problem"]):
            raise UserError(str(problem))
        yield int(sum(batch["images"]))
