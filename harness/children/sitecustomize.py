"""For the Pythons that tests start. Full collections take a tenth of their imports' time, and find next to nothing."""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
