"""Finds the files of a model or an adapter, and tells when its name last came to mean other bytes.

vLLM does not say what it read. So files identify what was loaded only if they are older than the load.
"""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from kvhal.engine.fingerprint import weight_files
from kvhal.errors import SetupError

ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_CONFIGS = "*processor_config.json"
# An adapter's, then a model's. Any of them shows which snapshot of a hub's cache holds the checkpoint.
_MARKERS = (ADAPTER_CONFIG, "model.safetensors.index.json", "model.safetensors", "config.json", "params.json")


class Checkpoint(NamedTuple):
    """A model or an adapter on this host."""

    folder: Path
    in_hub_cache: bool = False
    ref: str | None = None
    """The hub's branch or tag that led to `folder`, unless vLLM is known to have used that commit."""

    def files(self) -> list[Path]:
        """Those that decide the KV."""
        patterns = (ADAPTER_CONFIG, PROCESSOR_CONFIGS, "*.index.json")
        settings = (file for pattern in patterns for file in self.folder.glob(pattern))
        return sorted([*weight_files(self.folder), *settings])

    def last_change_ns(self, *, removals: bool = True) -> int:
        """A removal shows only in the folder's own time, which any other new entry sets too."""
        if not self.in_hub_cache:
            return max([self.folder.stat().st_ctime_ns if removals else 0, *map(_change_ns, self.files())])
        # The Hugging Face cache links a file into a commit's snapshot once it is whole. That is no change.
        times = [
            file.stat().st_ctime_ns
            for file in self.files()
            if not file.is_symlink() or file.stat().st_ctime_ns > file.lstat().st_ctime_ns
        ]
        if self.ref is not None and len(os.listdir(self.folder.parent)) > 1:
            times.append((self.folder.parents[1] / "refs" / self.ref).stat().st_ctime_ns)
        return max(times, default=0)


def find_checkpoint(name: str, revision: str | None = None, download_dir: str | None = None) -> Checkpoint:
    """`name` is a path, or a repository that vLLM has downloaded. Nothing is downloaded here."""
    if os.path.isabs(path := os.path.expanduser(name)) or os.path.exists(path):
        return Checkpoint(Path(path))
    from huggingface_hub import try_to_load_from_cache
    from vllm import envs

    try:
        if envs.VLLM_USE_MODELSCOPE:
            from modelscope import snapshot_download

            path = snapshot_download(name, revision=revision, cache_dir=download_dir, local_files_only=True)
            return Checkpoint(Path(path))
        for marker in _MARKERS:
            if isinstance(file := try_to_load_from_cache(name, marker, download_dir, revision), str):
                folder = Path(file).parent
                return Checkpoint(folder, True, None if folder.name == revision else revision or "main")
    except Exception as error:
        raise SetupError(f"{name} is neither a folder nor a downloaded model ({error})") from error
    raise SetupError(f"{name} is neither a folder nor a downloaded model")


def _change_ns(path: Path) -> int:
    """The last change to the file, or to a link or folder that leads to it. No copy sets that time back."""
    if path == path.parent:
        return 0
    status = path.lstat()
    own_ns = status.st_ctime_ns
    if stat.S_ISLNK(status.st_mode):
        path.stat()  # Raises for a circle of links.
        own_ns = max(own_ns, _change_ns(path.parent / path.readlink()))
    elif stat.S_ISDIR(status.st_mode):
        # A new entry sets both times of a folder. A rename sets its change time, and modifies its parent.
        own_ns = 0 if own_ns == status.st_mtime_ns else min(own_ns, path.parent.stat().st_mtime_ns)
    return max(own_ns, _change_ns(path.parent))
