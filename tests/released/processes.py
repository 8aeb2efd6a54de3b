import os
from pathlib import Path

import kvhal


def variables(*folders):
    """For a child that must run the same kvhal as this process, and also import from `folders`."""
    root = Path(kvhal.__file__).parents[1]
    paths = [*folders, root, root / "backends", root / "kernels"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
