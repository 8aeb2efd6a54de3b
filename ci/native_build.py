"""Compiles kernels/kvhal_kernels/csrc. It needs only the standard library, as the hardware lane does.

Each NAME.c and NAME.cu becomes libNAME.so. All are optional: kernels/kvhal_kernels/library.py loads one, or
reads the reason that there is none.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "kernels" / "kvhal_kernels" / "csrc"
C_FLAGS = ("-std=c11", "-O3", "-fPIC", "-shared", "-pthread")
NVCC_FLAGS = ("-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", "--cudart=static")
CUDA_ARCHITECTURES = (80, 90, 121)
TIMEOUT_S = 300


class NotBuiltError(Exception):
    """The message is the reason, with the remedy."""


def build_all(folder: Path, platform: str | None) -> tuple[list[Path], list[Path]]:
    """Returns the libraries that it left in `folder`, and a NAME.absent with the reason for each other."""
    if (setting := os.environ.get("NO_NATIVE_EXT", "")) not in ("", "0", "1"):
        raise ValueError(
            f"NO_NATIVE_EXT is {setting!r}; set it to 1 to build no native code, or leave it out"
        )
    libraries, notes = [], []
    for source in sorted([*SOURCES.glob("*.c"), *SOURCES.glob("*.cu")]):
        library = folder / f"lib{source.stem}.so"
        try:
            if setting == "1":
                raise NotBuiltError("kvhal was built with NO_NATIVE_EXT=1; install it again without that")
            if source.suffix == ".c":
                compile_c(source, library)
            else:
                _require_cuda(platform)
                compile_cuda(source, library)
        except NotBuiltError as reason:
            notes.append(folder / f"{source.stem}.absent")
            notes[-1].write_text(str(reason), encoding="utf-8", errors="replace")
        else:
            libraries.append(library)
    return libraries, notes


def compile_c(source: Path, library: Path) -> None:
    compiler = _find("C compiler", "CC", ["cc", "gcc", "clang"])
    _run(compiler, "CC", [*C_FLAGS, "-o", str(library), str(source)], library)


def compile_cuda(source: Path, library: Path) -> None:
    toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    nvcc = _find("CUDA compiler", "CUDACXX", ["nvcc", f"{toolkit}/bin/nvcc"])
    offered = _run(nvcc, "CUDACXX", ["--list-gpu-code"]).split()
    known = [number for number in CUDA_ARCHITECTURES if f"sm_{number}" in offered]
    if not known:
        raise NotBuiltError(
            f"{shlex.join(nvcc)} knew no sm_{CUDA_ARCHITECTURES[0]} when kvhal was built; set CUDACXX to a "
            "newer nvcc, then install kvhal again"
        )
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in known]
    # The oldest PTX, because the driver compiles it for every later GPU.
    targets.append(f"-gencode=arch=compute_{known[0]},code=compute_{known[0]}")
    _run(nvcc, "CUDACXX", [*NVCC_FLAGS, *targets, "-o", str(library), str(source)], library)


def _require_cuda(platform: str | None) -> None:
    remedy = "install it again with PLATFORM=cuda"
    if platform is None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise NotBuiltError(f"kvhal was built with no PLATFORM and no NVIDIA driver; {remedy}") from None
    elif platform != "cuda":
        raise NotBuiltError(f"kvhal was built with PLATFORM={platform}; {remedy}")


def _find(kind: str, variable: str, usual: Sequence[str]) -> list[str]:
    named = shlex.split(os.environ.get(variable, ""))
    for words in [named] if named else [[name] for name in usual]:
        if shutil.which(words[0]):
            return words
    tried = f"{variable} is {shlex.join(named)}" if named else f"tried {', '.join(usual)}"
    raise NotBuiltError(f"no {kind} was found when kvhal was built ({tried}); install one, then kvhal again")


def _run(compiler: list[str], variable: str, arguments: list[str], product: Path | None = None) -> str:
    try:
        result = subprocess.run(
            [*compiler, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if result.returncode == 0 and (product is None or product.exists()):
            return result.stdout
        lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode} and no library"]
        cause = next((line for line in lines if "error" in line), lines[-1])
    raise NotBuiltError(
        f"{shlex.join(compiler)} could not compile it when kvhal was built ({cause}); mend that or set "
        f"{variable} to another compiler, then install kvhal again"
    )
