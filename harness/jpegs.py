"""Makes JPEG files of many kinds."""

from typing import NamedTuple

import cv2
import numpy as np

from harness import corpus

LAYOUTS = ("420", "422", "440", "444", "grey")


def _framed_photo(size_hw):
    image = next(corpus.noisy(size_hw))
    image[: size_hw[0] // 3], image[size_hw[0] * 3 // 4 :] = 255, 0
    return image


CONTENTS = {
    "photo": lambda size_hw: next(corpus.noisy(size_hw)),
    "noise": lambda size_hw: np.random.default_rng(size_hw).integers(0, 256, (*size_hw, 3), dtype=np.uint8),
    "white": lambda size_hw: np.full((*size_hw, 3), 255, np.uint8),
    "grey": lambda size_hw: np.full((*size_hw, 3), 128, np.uint8),
    "photo with flat bars": _framed_photo,
}


class Kind(NamedTuple):
    size_hw: tuple[int, int] = (97, 131)
    layout: str = "420"
    content: str = "photo"
    quality: int = 90
    restart_mcus: int = 0
    has_own_tables: bool = False

    def encoded(self):
        image, is_grey = CONTENTS[self.content](self.size_hw), self.layout == "grey"
        settings = [cv2.IMWRITE_JPEG_QUALITY, self.quality, cv2.IMWRITE_JPEG_RST_INTERVAL, self.restart_mcus]
        settings += [
            cv2.IMWRITE_JPEG_OPTIMIZE,
            int(self.has_own_tables),
            *([] if is_grey else corpus.sampling(self.layout)),
        ]
        return cv2.imencode(".jpg", image[..., 1] if is_grey else image, settings)[1].tobytes()
