"""Places host memory on the NUMA node of a PCI device."""

import ctypes
import logging
import mmap
import os
import platform
from pathlib import Path

log = logging.getLogger(__name__)

PCI_DEVICES = Path("/sys/bus/pci/devices")
# libc has no wrapper for mbind, and libnuma is often not installed.
_MBIND = {"x86_64": 237, "aarch64": 235}
_MPOL_PREFERRED = 1


def node_of(pci_address: str) -> int | None:
    """Takes domain:bus:device.function in hex, as any vendor writes it. None if Linux knows no node."""
    try:
        domain, rest = pci_address.lower().split(":", 1)
        node = int((PCI_DEVICES / f"{int(domain, 16):04x}:{rest}" / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def prefer(mapping: mmap.mmap, node: int) -> None:
    """Take the mapping's untouched pages from `node` while it has any, and from other nodes after that."""
    if (number := _MBIND.get(platform.machine())) is None:
        cause = f"the number of mbind on {platform.machine()} is not known"
    else:
        words = node // 64 + 1
        mask = (ctypes.c_uint64 * words)(*[0] * (words - 1), 1 << node % 64)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        # Linux reads one bit fewer than the mask is said to have.
        nodes = (ctypes.addressof(mask), 64 * words + 1)
        arguments = (number, address, len(mapping), _MPOL_PREFERRED, *nodes, 0)
        if not ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_ulong, arguments)):
            return
        cause = f"mbind: {os.strerror(ctypes.get_errno())}; a container needs CAP_SYS_NICE and that node"
    log.warning("Host memory is not placed on NUMA node %d, so copies may be slower (%s)", node, cause)
