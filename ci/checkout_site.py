"""Lays a checkout out in a folder that serves as its install. It needs only the standard library."""

import re
import runpy
import shutil
from pathlib import Path

PACKAGES = ("kvhal", "backends/kvhal_backends", "kernels/kvhal_kernels")


def lay_out(checkout: Path, site: Path, platform: str) -> dict[str, str]:
    """Put `site` first on a Python's path to use it. Returns how the build of each native library went."""
    for package in map(checkout.joinpath, PACKAGES):
        shutil.copytree(package, site / package.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    # Python 3.10 has no TOML reader.
    project = (checkout / "pyproject.toml").read_text()
    version = re.findall(r'^version = "(.+)"$', project, re.MULTILINE)[0]
    groups = re.findall(r'^\[project\.entry-points\."(.+)"\]\n((?:.+\n)+)', project, re.MULTILINE)
    about = site / f"kvhal-{version}.dist-info"
    (about / "extra_metadata").mkdir(parents=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvhal\nVersion: {version}\n")
    entry_points = "".join(f"[{group}]\n{lines}" for group, lines in groups)
    (about / "entry_points.txt").write_text(entry_points.replace('"', ""))
    build_all = runpy.run_path(str(checkout / "ci" / "native_build.py"))["build_all"]
    libraries, notes = build_all(site / "kvhal_kernels", platform)
    built = {library.name: "built" for library in libraries}
    for note in notes:
        built[f"lib{note.stem}.so"] = note.read_text("utf-8")
        note.rename(about / "extra_metadata" / note.name)
    return built
