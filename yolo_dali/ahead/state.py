"""Tells whether a model would still give what it gave earlier."""

import contextlib
import copy
import ctypes
import itertools
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch.nn.modules import module as every_module

from yolo_dali.inference import replay
from yolo_dali.inference.replay import same_bits
from yolo_dali.runtime import core

RANDOM_OR_LEARNING = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)

_list_entries = core.function("list_entries", c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_int64)
_next_entry = ctypes.pythonapi.PyDict_Next


class ModelState:
    """A model's layers, attributes, hooks and weights, and torch's own switches, as they were when this was made.

    `is_pure` says that a pass has no effect but its result, so that it may run early, or as a CUDA graph.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self._hooks = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        self._hooks += (table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks))
        parts = (table for each in modules for table in (each._modules, each._parameters, each._buffers) if table)
        self._attributes = _Entries([*map(vars, modules), *parts])
        self._switches, self._is_hooked = _switches(), any(self._hooks)
        self._weights = [
            each for each in itertools.chain(model.parameters(), model.buffers()) if each.is_floating_point()
        ]
        self.is_pure = not (
            self._is_hooked
            or any(map(_is_impure, modules))
            or (torch.is_grad_enabled() and any(weight.requires_grad for weight in self._weights))
            or torch.is_autocast_enabled()
            or not all(map(_is_dense, self._weights))
            or len({weight.device for weight in self._weights}) != 1
        )
        self._addresses = list(map(torch.Tensor.data_ptr, self._weights))
        if self.is_pure:
            self._flat = [weight.detach().as_strided([weight.numel()], [1]) for weight in self._weights]
            self._values = torch.cat(self._flat)

    def holds(self) -> bool:
        """Tells whether nothing has changed. It compares the weights' values, as torch misses edits through `.data`."""
        has_other_values = self.is_pure and torch.ne(torch.cat(self._flat), self._values).any()  # It overlaps the rest.
        return (
            self._attributes.are_the_same()
            and self._is_hooked == any(self._hooks)
            and self._switches == _switches()
            and self._addresses == list(map(torch.Tensor.data_ptr, self._weights))
            and not has_other_values
        )

    def accept_own_changes(self) -> None:
        """Takes in what a pass has changed: a model's head keeps grids as attributes, and remakes them for a shape."""
        if not self._attributes.are_the_same():
            self._attributes = _Entries(self._attributes.tables)


class _Entries:
    """The very objects that some dicts hold. It keeps them alive, so that no other object can take an address."""

    def __init__(self, tables: list[Any]) -> None:
        self.tables, self._copies = tables, list(map(dict, tables))
        self._dicts = (ctypes.py_object * len(tables))(*tables)
        self._addresses = (c_void_p * (2 * sum(map(len, tables))))()
        self._listed = self._listing()

    def are_the_same(self) -> bool:
        return self._listing() == self._listed

    def _listing(self) -> tuple[int, bytes]:
        count = _list_entries(_next_entry, self._dicts, len(self.tables), self._addresses, len(self._addresses))
        return count, bytes(self._addresses)


def is_repeatable(model: torch.nn.Module, image: torch.Tensor, outputs: Any) -> bool:
    """Tries a copy of the model, to tell whether it remembers earlier frames or draws random numbers."""
    with contextlib.suppress(Exception), replay.running(), torch.random.fork_rng([image.device] * image.is_cuda):
        twin = copy.deepcopy(model)
        twin(1 - image)
        return same_bits(twin(image), outputs)
    return False


def _is_dense(weight: torch.Tensor) -> bool:
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _is_impure(module: torch.nn.Module) -> bool:
    """Tells whether a layer is random, learns, or has its `forward` wrapped. Fusing only swaps in another method."""
    is_wrapped = "forward" in vars(module) and getattr(module.forward, "__self__", None) is not module
    return is_wrapped or (module.training and isinstance(module, RANDOM_OR_LEARNING))


def _switches() -> list[object]:
    cudnn = torch.backends.cudnn
    modes = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled()]
    switches: list[object] = [*modes, cudnn.enabled, cudnn.benchmark, cudnn.deterministic]
    try:
        return [*switches, cudnn.allow_tf32, torch.get_float32_matmul_precision()]
    except RuntimeError:  # The program has used the newer way to set them.
        return [*switches, cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision]  # type: ignore[attr-defined]
