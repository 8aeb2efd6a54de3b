"""Finds and reads a Hugging Face model's config.json."""

import json
import os
import re
from pathlib import Path

from kvhal.config.wording import one_line
from kvhal.errors import SetupError

_NAME = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LARGEST_BYTES = 16 << 20  # Quantised models list every layer.


def read_config(model: str) -> dict[str, object]:
    """`model` is a folder, a file or, if there is no such path, a name on the hub."""
    file = Path(os.path.expanduser(model))
    if os.path.isdir(file):
        file /= _NAME
    elif not os.path.exists(file) and _HUB_NAME.fullmatch(model) and file.suffix != ".json":
        file = _download(model)
    try:
        with open(file, "rb") as opened:
            data = opened.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"cannot read {str(file)!r} ({error.strerror}); give a model's folder, {_NAME} or hub name"
        ) from None
    try:
        if len(data) > _LARGEST_BYTES:
            raise ValueError("it is over 16 MiB")
        if not isinstance(config := json.loads(data), dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{str(file)!r} is not a model's {_NAME}: {error}") from None
    return config


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise SetupError(
            f"{name} is not a path; to fetch it from the hub, run pip install huggingface_hub"
        ) from None
    try:
        return Path(hf_hub_download(name, _NAME))
    except Exception as error:  # noqa: BLE001 - the hub's client raises its HTTP library's errors too
        cause = one_line(str(error).strip().partition("\n")[0][:200])
        raise SetupError(
            f"{name} is not a path, and the hub did not give its {_NAME} ({cause}); check the name, log in "
            "for a gated model, or give the file"
        ) from None
