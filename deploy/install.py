"""Adds kvhal to an image that has vLLM, and changes no package that is there.

A plain `pip install` would also resolve the dependencies of torch, which vendors' images override on purpose.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
# These must match the image's toolkit, so they are never fetched.
FROM_THE_VENDOR = {"torch", "torch-npu", "triton"}


def pip(*words: str | Path) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", *words, "--no-cache-dir"]):
        sys.exit(status)


def requirements(extras: list[str]) -> list[str]:
    importlib.invalidate_caches()
    about = metadata.metadata("kvhal")
    offered = about.get_all("Provides-Extra")
    if unknown := sorted(set(extras) - set(offered)):
        sys.exit(f"EXTRAS has {', '.join(unknown)}; use any of {', '.join(offered)}")
    return [
        f"{need.name}{need.specifier}"
        for need in map(Requirement, about.get_all("Requires-Dist"))
        if need.name not in FROM_THE_VENDOR
        and (need.marker is None or any(need.marker.evaluate({"extra": extra}) for extra in ["", *extras]))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", default="", help="a wheel in dist/, to install in place of the source")
    parser.add_argument("--extras", default="", help="kvhal's extras, with commas between")
    arguments = parser.parse_args()
    source = ROOT / "dist" / Path(arguments.wheel).name if arguments.wheel else ROOT
    if not source.exists():
        sys.exit(f"WHEEL is {arguments.wheel!r}, which is not in dist/; put it there, or leave WHEEL out")
    pip("install", "--no-deps", "--force-reinstall", source)
    with tempfile.NamedTemporaryFile("w") as pins:
        freeze = [sys.executable, "-m", "pip", "list", "--format=freeze"]
        subprocess.run(freeze, stdout=pins, check=True)
        extras = arguments.extras.replace(",", " ").split()
        pip("install", "--constraint", pins.name, *requirements(extras))


if __name__ == "__main__":
    main()
