"""A fake torch_musa. `torch.musa` holds only what api.json lists, with exactly those parameters.

api.json has the names and parameters of torch_musa 2.7.1 that the fake offers. Add others to both.
"""

import inspect
import json
from pathlib import Path
from types import ModuleType

import torch

__version__ = "2.7.1"


def _autoload():
    from tests.fakes.torch_device import native, operators
    from torch_musa import device_module

    module = ModuleType("torch.musa")
    for name, listed in json.loads(Path(__file__).with_name("api.json").read_text()).items():
        hold_to(listed, offered := getattr(device_module, name), name)
        setattr(module, name, offered)
    torch.utils.rename_privateuse1_backend("musa")
    torch._register_device_module("musa", module)
    torch.version.musa = "40300"
    operators.install("musa", "PrivateUse1")
    operators.launch_checks.append(device_module.raise_last_error)
    if native.runtime.number(b"without_ipc", 0):
        del torch.UntypedStorage._share_musa_, torch.UntypedStorage._new_shared_musa
        device_module.Event.ipc_handle = property()


def hold_to(listed, offered, name):
    """A list is a function's parameters; an object is a class, with its constructor under "()"."""
    if isinstance(listed, dict):
        if extra := {member for member in dir(offered) if not member.startswith("_")} - set(listed):
            raise TypeError(f"torch_musa's {name} has no {sorted(extra)}")
        for member, parameters in listed.items():
            if parameters is not None:
                hold_to(
                    parameters, offered if member == "()" else getattr(offered, member), f"{name}.{member}"
                )
    elif (
        found := [str(one) for one in inspect.signature(offered).parameters.values() if one.name != "self"]
    ) != listed:
        raise TypeError(f"torch_musa's {name} takes {listed}, not {found}")
