"""Builds and reuses the Python environments that lanes run in. Each has a recipe in ci/envs."""

import fcntl
import hashlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("CI_ENV_DIR") or Path.home() / ".cache" / "kvhal-ci")
RECIPES = ROOT / "ci" / "envs"
# A change to one of these needs a new editable install.
BUILD_INPUTS = ("pyproject.toml", "ci/build_hook.py", "kernels/**/*.c", "kernels/**/*.h", "kernels/**/*.cu")


def variables(name: str) -> dict[str, str]:
    """The process environment of a command in that Python environment."""
    # Packages are installed without bytecode; unless it may be written, every start compiles torch again.
    unwanted = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "PLATFORM", "NO_NATIVE_EXT")
    kept = {key: value for key, value in os.environ.items() if key not in unwanted}
    return {
        **{key: value for key, value in kept.items() if not key.startswith("KVHAL_")},
        "PATH": f"{HOME / name / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": str(HOME / name),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def prepare(name: str, log: IO[str]) -> None:
    """Bring the environment up to date with its recipe and this checkout. Raises if a step fails."""
    home, recipe = HOME / name, RECIPES / f"{name}.sh"
    HOME.mkdir(parents=True, exist_ok=True)

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=ROOT, env=variables(name), stdout=log, stderr=log, check=True)

    with open(HOME / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        built, wanted = home / "recipe.stamp", _digest([recipe, RECIPES / "common.sh"])
        if _read(built) != wanted or not (home / "bin" / "python").exists():
            run("bash", "-euc", 'source "$0"; make_venv "$1"', RECIPES / "common.sh", sys.executable)
            run("bash", "-euo", "pipefail", "-c", 'source "$0"; source "$1"', RECIPES / "common.sh", recipe)
            built.write_text(wanted)
        # The token is kept in the checkout too, because a fresh clone in the same place has no native code.
        inputs = _digest(path for pattern in BUILD_INPUTS for path in sorted(ROOT.glob(pattern)))
        ours, theirs = ROOT / ".ci_cache" / name, home / "install.stamp"
        if not _read(ours).startswith(inputs) or _read(ours) != _read(theirs):
            with open(HOME / "checkout.lock", "w") as checkout_lock:
                fcntl.flock(checkout_lock, fcntl.LOCK_EX)
                run("pip", "install", "--no-build-isolation", "--no-deps", "--editable", ".")
            ours.parent.mkdir(exist_ok=True)
            ours.write_text(inputs + secrets.token_hex(8))
            theirs.write_text(_read(ours))


def _read(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
