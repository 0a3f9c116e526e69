"""`cfx explain`: in this process or, on a cluster, on Ray Data with a pool of ONNX Runtime actors."""

import logging
import math
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from cfx_dist import console
from cfx_dist.classifiers.functions import anchored_function
from cfx_dist.classifiers.runtime import provider_problem
from cfx_dist.config.commands import ExplainSettings
from cfx_dist.data.decoding import ahead
from cfx_dist.data.manifest import PixelRanges
from cfx_dist.distributed import cluster
from cfx_dist.distributed.places import check_storage, lasting, shared
from cfx_dist.distributed.resources import Demand, plan, supply, working_gpus
from cfx_dist.errors import UserError, WorkerError
from cfx_dist.inference.batch import ChunkExplainer
from cfx_dist.inference.job import Job
from cfx_dist.inference.sources import Chunk
from cfx_dist.storage import Location

MOST_ACTORS = 64
RETRIES = 5


def explain(model: str, inputs: Sequence[str], out: str, options: ExplainSettings) -> None:
    lasting(out)
    if options.classifier:
        options = options.but(classifier=anchored_function(options.classifier))
    if not cluster.available() and not options.workers:
        Job(model, inputs, out, options).run()
        return
    job = Job(model, inputs, out, options.but(device="cpu"))  # which here only checks: the head may have no GPU
    with cluster.connected():
        nodes = supply()
        asked: float | None = {"auto": None, "cpu": 0, "cuda": 1}[options.device]
        if asked and not any(kind.gpus for kind in nodes):
            raise UserError("--device cuda: the cluster has no GPU and can start none. Use --device cpu.")
        plan(options.workers or 1, None, asked, nodes)  # refuses what can never start

        def on_actors(chunks: list[Chunk]) -> Iterator[int]:
            gpus = working_gpus(asked, provider_problem, "Use --device cpu.")
            demand = plan(options.workers or 1, None, gpus, nodes, copies=1 if options.workers else MOST_ACTORS)
            # An actor's words never reach the user, so one that holds a GPU has to use it or stop.
            there = options.but(device="cuda" if gpus else "cpu")
            actors = min(options.workers or min(demand.room(nodes), MOST_ACTORS), len(chunks))
            return _on_actors(job, there, chunks, Demand(actors, demand.cpus, demand.gpus))

        check_storage(job.out, {"MODEL": job.model, "INPUT": job.places[0]})
        job.run(on_actors)


class ExplainActor:
    """Reads, explains and writes whole chunks, so no image passes through Ray and no reader competes for CPUs."""

    def __init__(
        self,
        model: Location,
        out: Location,
        options: ExplainSettings,
        threads: int,
        ranges: PixelRanges | None,
        sees_out: Callable[[], None],
    ) -> None:
        self.arguments, self.ranges, self.sees_out = (model, out, options, threads), ranges, sees_out

    @cached_property
    def explainer(self) -> ChunkExplainer:
        self.sees_out()
        explainer = ChunkExplainer(*self.arguments)
        explainer.pixel_ranges = self.ranges
        return explainer

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        chunks = pickle.loads(row["chunks"])
        try:
            return {"images": sum(ahead(self.explainer, chunks, len(chunks))), "problem": ""}
        except UserError as error:
            return {"images": 0, "problem": str(error).encode(errors="backslashreplace").decode()}


def _on_actors(job: Job, options: ExplainSettings, chunks: list[Chunk], demand: Demand) -> Iterator[int]:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # An actor does a chunk on each of its CPUs, which keeps a GPU busy while other threads decode and write.
    size = min(demand.cpus, math.ceil(len(chunks) / demand.workers))
    rows = [{"chunks": pickle.dumps(chunks[start : start + size])} for start in range(0, len(chunks), size)]
    most = min(demand.workers, len(rows))
    console.say(f"Starting {Demand(most, demand.cpus, demand.gpus)}.")
    with shared(job.out) as sees_out, warnings.catch_warnings(action="ignore"):
        done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            ExplainActor,
            fn_constructor_args=(
                job.model,
                job.out,
                options,
                demand.cpus // size,
                job.explainer.pixel_ranges,
                sees_out,
            ),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=most, initial_size=most),
            num_cpus=demand.cpus,
            num_gpus=demand.gpus,
            max_task_retries=RETRIES,
        )
        try:
            for batch in done.iter_batches(batch_size=None, prefetch_batches=0):
                if problem := next(filter(None, batch["problem"]), None):
                    raise UserError(str(problem))
                yield int(sum(batch["images"]))
        except ray.exceptions.RayError as error:
            raise WorkerError(f"The actors kept failing. The same command goes on from here.\n{error}") from None
