"""Sets up for `kvhal demo` and runs it. It needs only the standard library.

The demo's environment sees the packages of the Python that runs this, behind its own. So an installed vLLM
or vendor's torch is used, and pip, which never writes outside its environment, leaves it as it is.
"""

import hashlib
import os
import site
import sys
from importlib.util import find_spec

import environments

SOURCES = (*environments.BUILD_INPUTS, "kvhal/**/*.py", "backends/**/*.py", "kernels/**/*.py")
BUILD_VARIABLES = ("PLATFORM", "NO_NATIVE_EXT", "CC", "CUDACXX")
SET_UP = """
make_venv "$1"
# Before Python 3.12 a new environment has a setuptools of its own, which would hide the one that vLLM pins.
[ -e "$(site_packages)/outside.pth" ] || pip uninstall --yes setuptools
printf '%s\\n' "$2" >"$(site_packages)/outside.pth"
need_system cc gcc libc6-dev || true # The demo then runs on the torch kernel, and says so.
pip install --no-compile "$3" ${4:+"$TORCH"}
"""


def prepare(name: str) -> None:
    folders = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    see_outside = "import site" + "".join(f"; site.addsitedir({folder!a})" for folder in folders)
    # vLLM brings the Transformers release that it needs, and the extra's must not hide that.
    target = "." if find_spec("vllm") else ".[demo]"
    arguments = (sys.executable, see_outside, target, "" if find_spec("torch") else "with torch")
    sources = environments.digest(environments.matching(SOURCES))
    wanted = ascii([sources, *arguments, *map(os.environ.get, BUILD_VARIABLES)])
    stamp = environments.HOME / name / "install.stamp"
    with environments.locked(name):
        if environments.read(stamp) != wanted:
            print(f"Installing kvhal in {stamp.parent}; the first time takes minutes ...", file=sys.stderr)
            stamp.unlink(missing_ok=True)
            environments.shell(environments.activated(name), SET_UP, *arguments)
            stamp.write_text(wanted)


def main() -> None:
    # A torch or vLLM that is installed later must not be hidden by what the demo got in its place.
    outside = ascii([sys.prefix, sys.version, *(bool(find_spec(name)) for name in ("torch", "vllm"))])
    name = f"demo-{hashlib.sha256(outside.encode()).hexdigest()[:8]}"
    try:
        prepare(name)
    except environments.SetupError as error:
        sys.exit(str(error))
    kvhal = environments.HOME / name / "bin" / "kvhal"
    os.execve(kvhal, [kvhal, "demo", *sys.argv[1:]], environments.activated(name))


if __name__ == "__main__":
    main()
