"""`cfx pack`, spread over the cluster when there is one."""

import os
from functools import partial
from typing import Any

from cfx_dist.config.pack import PackSettings
from cfx_dist.data.manifest import Manifest
from cfx_dist.distributed import cluster
from cfx_dist.distributed.ray_map import map_on_tasks
from cfx_dist.distributed.storage_checks import check_storage, require_persistent
from cfx_dist.packing import pipeline


def pack(source: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> Manifest | None:
    """Pack `source` into `out` and return its manifest, or None after a dry run. `options` are the command's."""
    settings = PackSettings.parse(options)
    if settings.dry_run or not cluster.available():
        return pipeline.pack(source, out, settings)
    folder = require_persistent(out)
    with cluster.connected():
        check_storage(folder, {"SOURCE": source, "--images": settings.images, "--masks": settings.masks})
        return pipeline.pack(source, out, settings, partial(map_on_tasks, folder))
