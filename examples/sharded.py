"""One process per GPU, each with its share of the files:

torchrun --nproc-per-node 2 sharded.py SOURCE
"""

import os
import sys
from pathlib import Path

import torch

from yolo_dali import LoadImages

rank, processes, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
device = local_rank % torch.cuda.device_count() if torch.cuda.is_available() else "cpu"

lines = []
with LoadImages(sys.argv[1], vid_stride=3, device=device, shard_id=rank, num_shards=processes) as loader:
    for batch in loader.batches(32):
        sums = batch.images.sum(dim=(1, 2, 3)).tolist()  # Your model goes here.
        lines += map("{} {} {}\n".format, batch.paths, batch.frame_numbers, sums)
Path(f"shard-{rank}.txt").write_text("".join(lines))
