"""Files that are slow to make, shared by all the processes of one test run."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path

VARIABLE = "PARITY_CACHE"  # Names the folder. It must not outlive the run: a recipe says nothing of the code.


def made_once(path, recipe, make):
    """Calls `make` to write `path`, unless there is a copy from a recipe with the same `repr`."""
    if VARIABLE not in os.environ:
        make()
    elif (kept := Path(os.environ[VARIABLE], hashlib.sha256(repr(recipe).encode()).hexdigest())).exists():
        shutil.copyfile(kept, path)
    else:
        make()
        shutil.copyfile(path, kept.with_name(uuid.uuid4().hex)).replace(kept)  # So that nobody reads half a file.
    return path
