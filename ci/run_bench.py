"""Sets up the benchmarks' environment and runs them there. It needs only the standard library."""

import os
import sys

import environments
from benchmarks import options

NAME = "bench"


def main() -> None:
    options.parse()  # A mistake, or --help, does not wait for an install.
    if not (environments.HOME / NAME / "install.stamp").exists():
        print(f"Installing in {environments.HOME / NAME}; this takes minutes ...", file=sys.stderr)
    try:
        environments.prepare(NAME)
    except environments.SetupError as error:
        sys.exit(str(error))
    variables = {key: value for key, value in environments.variables(NAME).items() if "LMCACHE" not in key}
    variables["LMCACHE_TRACK_USAGE"] = "false"
    variables["PYTHONPATH"] = str(environments.ROOT / "ci")
    python = environments.HOME / NAME / "bin" / "python"
    os.execve(python, [python, "-m", "benchmarks", *sys.argv[1:]], variables)


if __name__ == "__main__":
    main()
