"""Shards through webdataset and Pillow, as tensors."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cfx_dist.data.decoding import decoded_batches
from cfx_dist.data.split import Split


class WebReader:
    def __init__(self, split: Split, device: torch.device) -> None:
        self.split, self.device = split, device

    def read(self, rows: np.ndarray, batch_size: int) -> Iterator[Tensor]:
        from webdataset.tariterators import tar_file_iterator

        def members(shard: int) -> list[bytes]:
            # Only the bytes are taken from webdataset: its own decoders unpickle some members.
            suffix = f".{self.split.manifest.extension}"
            with self.split.shard_file(shard).open("rb") as stream:
                found = tar_file_iterator(stream, select_files=lambda name: name.endswith(suffix))
                return [member["data"] for member in found]

        for batch in decoded_batches(self.split, rows, batch_size, members, torch.get_num_threads()):
            images = torch.from_numpy(batch)
            yield images.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else images
