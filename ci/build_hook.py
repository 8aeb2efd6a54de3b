"""Compiles the native kernel when kvhal is built. It is optional: if it cannot be, the reason is recorded.

kernels/kvhal_kernels/library.py reads what this leaves.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NAME = "host_copy"
FLAGS = ("-std=c11", "-O3", "-fPIC", "-shared", "-pthread")
COMPILE_TIMEOUT_S = 300


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "kernels", "kvhal_kernels")
        self._scratch = tempfile.TemporaryDirectory(prefix="kvhal-build-")
        library = Path(self._scratch.name, f"lib{NAME}.so")
        if reason := compile_library(package / "csrc" / f"{NAME}.c", library):
            self.app.display_warning(f"kvhal is built without its native kernel: {reason}")
            note = library.with_name(f"{NAME}.absent")
            note.write_text(reason, encoding="utf-8")
            build_data["extra_metadata"][str(note)] = note.name
        elif version == "editable":
            replace_atomically(package / library.name, library)
        else:
            build_data["force_include"][str(library)] = f"{package.name}/{library.name}"
            build_data["pure_python"] = False
            # The library is linked to no Python, so one wheel serves them all.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def compile_library(source: Path, library: Path) -> str | None:
    """Returns why there is no library, with the remedy, or None once it is built."""
    if (setting := os.environ.get("NO_NATIVE_EXT", "")) not in ("", "0", "1"):
        raise ValueError(
            f"NO_NATIVE_EXT is {setting!r}; set it to 1 to build no native code, or leave it out"
        )
    if setting == "1":
        return "kvhal was built with NO_NATIVE_EXT=1; install it again without that"
    named = shlex.split(os.environ.get("CC", ""))
    candidates = [named] if named else [["cc"], ["gcc"], ["clang"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if compiler is None:
        tried = f"CC is {shlex.join(named)}" if named else "tried cc, gcc and clang"
        return f"no C compiler was found when kvhal was built ({tried}); install one, then kvhal again"
    try:
        result = subprocess.run(
            [*compiler, *FLAGS, "-o", str(library), str(source)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=COMPILE_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if result.returncode == 0 and library.exists():
            return None
        lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode} and no library"]
        cause = next((line for line in lines if "error" in line), lines[-1])
    return (
        f"{shlex.join(compiler)} could not compile it when kvhal was built ({cause}); mend that or set CC "
        "to another compiler, then install kvhal again"
    )


def replace_atomically(target: Path, source: Path) -> None:
    """Processes that have the old library loaded keep it, and none ever sees half of the new one."""
    with tempfile.TemporaryDirectory(prefix=".build-", dir=target.parent) as beside:
        os.replace(shutil.copy(source, beside), target)
