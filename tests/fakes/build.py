"""Compiles the fakes. Each result is kept in the checkout's cache, under a digest of what went into it."""

import fcntl
import hashlib
import importlib.util
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CACHE = ROOT / ".ci_cache" / "fakes"


def package_folder(name):
    """Where a package is installed. It is not imported, which may need the fake to be built first."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"{name} is not installed here; run this lane through ci/test")
    return Path(next(iter(spec.submodule_search_locations)))


def cached(name, inputs, fill):
    """A folder that `fill(folder)` has filled. Files among the inputs count by their content."""
    parts = (part.read_bytes() if isinstance(part, Path) else repr(part).encode() for part in inputs)
    digest = hashlib.sha256(b"\0".join([Path(__file__).read_bytes(), *parts])).hexdigest()[:16]
    folder = CACHE / f"{name}-{digest}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / "complete").touch()
    return folder


def compile_object(name, sources, flags=()):
    """The sources as one translation unit, which takes a fraction of the time of one each."""
    unit = "".join(f'#include "{source}"\n' for source in sources)
    headers = sorted(HERE.rglob("*.h"))

    def fill(folder):
        compiler("-std=c++20", "-fPIC", "-c", *flags, "-x", "c++", "-", "-o", folder / "unit.o", text=unit)

    return cached(f"{name}-object", [*sources, *headers, flags], fill) / "unit.o"


def link(library, inputs, without=()):
    """`without` names functions to leave out, as an older release would."""
    flags = ["-shared", "-pthread", f"-Wl,-soname,{library.name},--no-as-needed"]
    if without:
        script = library.with_name(f"{library.name}.hidden")
        script.write_text(f"{{ local: {'; '.join(without)}; }};")
        flags.append(f"-Wl,--version-script={script}")
    compiler(*flags, *inputs, "-o", library)


def sources_in(*folders):
    return [source for folder in folders for source in sorted((HERE / folder).glob("*.cpp"))]


def compiler(*arguments, text=""):
    done = subprocess.run(["c++", *arguments], input=text, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"a fake did not compile:\n{done.stderr}")
