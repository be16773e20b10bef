"""Decoded pictures: BGR from OpenCV on the host, or raw planes from an engine on the card."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch


class Layout(enum.IntEnum):
    """How the planes lie in memory, without row padding. Mirrored in render.cu."""

    BGR = 0
    NV12 = 1
    P010 = 2
    JPEG_GREY = 3
    JPEG_444 = 4
    JPEG_422 = 5
    JPEG_440 = 6
    JPEG_420 = 7
    YUV_422 = 8  # Laid out as a JPEG's planes are, but converted as video is.
    YUV_420 = 9

    @property
    def extra_bits(self) -> int:
        """Beyond 8. Such a sample lies in the top of two bytes."""
        return 2 if self is Layout.P010 else 0


class Orientation(enum.IntFlag):
    """From shown to stored coordinates: swap the axes first, then flip. Mirrored in render.cu."""

    UPRIGHT = 0
    FLIP_X = 1
    FLIP_Y = 2
    TRANSPOSE = 4

    @staticmethod
    def marker() -> np.ndarray:
        """Returns a BGR picture whose turns and mirrorings can all be told apart."""
        image = np.zeros((32, 64, 3), np.uint8)
        image[:16, :16] = 255
        return image

    @classmethod
    def of_marker(cls, shown: np.ndarray) -> Self:
        """Works out how `marker()` was turned and mirrored to give this picture."""
        turned = shown.shape[0] > shown.shape[1]
        stored = shown.swapaxes(0, 1) if turned else shown
        corners = stored[[4, 4, -4, -4], [4, -4, 4, -4], 0]
        return cls(int(corners.argmax()) | cls.TRANSPOSE * turned)


class Siting(NamedTuple):
    """Where a chroma sample lies, in half pixels from the top left of the four that it serves."""

    down: int = 1
    right: int = 1


CENTRED = Siting()


class Conversion(NamedTuple):
    """The constants of one YUV to RGB conversion. Gains have 16 fractional bits."""

    black: int = 0
    luma: int = 0
    v_to_red: int = 0
    u_to_blue: int = 0
    u_to_green: int = 0
    v_to_green: int = 0
    chroma_down: int = CENTRED.down
    chroma_right: int = CENTRED.right


NO_CONVERSION = Conversion()


@dataclass(frozen=True)
class ColourTable:
    """The mapping of HDR to SDR, on the card. Tables that were made from the same metadata are equal."""

    metadata: Hashable
    nodes: torch.Tensor = field(compare=False, repr=False)


@dataclass(frozen=True)
class PixelFormat:
    """All that is needed to turn a buffer into the picture that OpenCV would show."""

    layout: Layout
    stored_hw: tuple[int, int]
    orientation: Orientation = Orientation.UPRIGHT
    conversion: Conversion = NO_CONVERSION
    table: ColourTable | None = None  # Only P010 can have one.

    @cached_property
    def shown_hw(self) -> tuple[int, int]:
        height, width = self.stored_hw
        return (width, height) if self.orientation & Orientation.TRANSPOSE else (height, width)

    @cached_property
    def nbytes(self) -> int:
        height, width = self.stored_hw
        if self.layout in (Layout.NV12, Layout.P010):
            return 3 * height * width // (1 if self.layout.extra_bits else 2)
        chroma_height = (height + 1) // 2 if self.layout.name[-3:] in ("440", "420") else height
        chroma_width = (width + 1) // 2 if self.layout.name[-3:] in ("422", "420") else width
        return height * width + (0 if self.layout is Layout.JPEG_GREY else 2 * chroma_height * chroma_width)


@dataclass(eq=False, slots=True)
class Pictures:
    """A run of one format: (H, W, 3) arrays on the host, or the rows of a tensor that the card has finished writing."""

    format: PixelFormat
    data: tuple[np.ndarray, ...] | torch.Tensor

    @classmethod
    def from_bgr(cls, *images: np.ndarray) -> Self:
        return cls(PixelFormat(Layout.BGR, (images[0].shape[0], images[0].shape[1])), images)

    def __len__(self) -> int:
        return len(self.data) if isinstance(self.data, tuple) else self.data.shape[0]

    def only(self, index: int) -> Self:
        return self if len(self) == 1 else type(self)(self.format, self.data[index : index + 1])

    @property
    def nbytes(self) -> int:
        return len(self) * self.format.nbytes

    @property
    def on_host(self) -> bool:
        return isinstance(self.data, tuple)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        assert isinstance(self.data, tuple)
        return self.data

    @property
    def planes(self) -> torch.Tensor:
        assert not isinstance(self.data, tuple)
        return self.data
