"""How large a batch fits into the memory that is free."""

import torch

from yolo_dali.runtime.limits import available_bytes


def free_bytes(device: torch.device) -> int:
    """What torch holds and does not use counts as free."""
    if device.type != "cuda":
        return available_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def power_of_two(room: float, most: int) -> int:
    """The largest that fits, from 1 to `most`."""
    return min(1 << max(int(room).bit_length() - 1, 0), most)
