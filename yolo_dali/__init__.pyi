from . import fn as fn
from .ahead.scripts import work_ahead as work_ahead
from .detect.detector import Detector as Detector
from .detect.found import Found as Found
from .device.card import release as release
from .encode.writers import VideoWriter as VideoWriter
from .inference.replay import Replay as Replay
from .loaders.base import FallbackError as FallbackError
from .loaders.batch import Batch as Batch
from .loaders.frame import Frame as Frame
from .loaders.images import LoadImages as LoadImages
from .loaders.screenshots import LoadScreenshots as LoadScreenshots
from .loaders.streams import LoadStreams as LoadStreams
from .render.letterbox import letterbox as letterbox
from .sources.finding import IMG_FORMATS as IMG_FORMATS
from .sources.finding import VID_FORMATS as VID_FORMATS

__version__: str
