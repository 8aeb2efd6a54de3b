"""Builds kvhal for PLATFORM: its native libraries, its dependency and a record of the preference.

Every build holds every backend, because pip reuses a wheel whatever PLATFORM says.
"""

import os
import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each PLATFORM, and the extra whose packages it adds. No index has torch_musa.
EXTRAS = {"cpu": None, "cuda": "cuda", "musa": None, "ascend": "ascend", "ascend-a3": "ascend"}
ELF_MACHINES = {62: "linux_x86_64", 183: "linux_aarch64"}


class PlatformBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = os.environ.get("PLATFORM", "").strip() or None
        if platform not in (None, *EXTRAS):
            raise ValueError(f"PLATFORM is {platform!r}; use one of {', '.join(EXTRAS)}, or leave it out")
        self._scratch = tempfile.TemporaryDirectory(prefix="kvhal-build-")
        scratch = Path(self._scratch.name)
        # hatchling loads this file by its path, so its neighbours cannot be imported.
        build_all = runpy.run_path(str(Path(self.root, "ci", "native_build.py")))["build_all"]
        libraries, notes = build_all(scratch, platform)
        for note in notes:
            self.app.display_warning(f"kvhal is built without lib{note.stem}.so: {note.read_text('utf-8')}")
            build_data["extra_metadata"][str(note)] = note.name
        if platform is not None:
            (scratch / "platform").write_text(platform, encoding="utf-8")
            build_data["extra_metadata"][str(scratch / "platform")] = "platform"
            if extra := EXTRAS[platform]:
                build_data["dependencies"] += self.metadata.core.optional_dependencies[extra]
        package = Path(self.root, "kernels", "kvhal_kernels")
        for library in libraries:
            if version == "editable":
                replace_atomically(package / library.name, library)
            else:
                build_data["force_include"][str(library)] = f"{package.name}/{library.name}"
                build_data["pure_python"] = False
                # The libraries are linked to no Python, so one wheel serves them all.
                build_data["tag"] = f"py3-none-{platform_tag(libraries)}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def platform_tag(libraries: list[Path]) -> str:
    """Read from the libraries, so that a cross compiler in CC is all that a cross build needs."""
    own = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    tags = {
        library.name: ELF_MACHINES.get(int.from_bytes(library.read_bytes()[18:20], "little"), own)
        for library in libraries
    }
    tag, *others = set(tags.values())
    if others:
        raise ValueError(
            f"CC and CUDACXX build for different processors ({tags}); name two that agree, or a PLATFORM "
            "other than cuda"
        )
    return tag


def replace_atomically(target: Path, source: Path) -> None:
    """Processes that have the old library loaded keep it, and none ever sees half of the new one."""
    with tempfile.TemporaryDirectory(prefix=".build-", dir=target.parent) as beside:
        os.replace(shutil.copy(source, beside), target)
