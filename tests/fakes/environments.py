"""The variables that put a process, and its children, on a fake accelerator.

Each function takes switches as keywords, and `without`: functions to leave out of the vendor's library.
"""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tests.fakes.build import HERE, ROOT, cached, compile_object, compiler, link, package_folder, sources_in

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "MUSA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_CANN_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")


def run(environment, *arguments, timeout_s=300):
    """Run Python with those arguments. It must succeed; the result is its output."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=timeout_s
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def ascend(*, without=(), **switches):
    """The real torch_npu on a fake ACL runtime."""
    plugin = package_folder("torch_npu")
    flags = ("-isystem", str(plugin / "include"), f"-DBUILT_FOR={version('torch_npu')}")
    unit = compile_object("acl", sources_in("runtime", "acl"), flags)

    def fill(folder):
        link(folder / "libascendcl.so", [unit, _refusals(folder, plugin)], without)
        compiler("-c", "-x", "c++", "-", "-o", folder / "empty.o")
        for name in (*_CANN_LIBRARIES, "dcmi", "opapi", "nnopbase"):
            link(folder / f"lib{name}.so", [folder / "empty.o", folder / "libascendcl.so"])
        link(folder / "libascend_hal.so", [folder / "empty.o"])
        for name in ("runtime", "compiler", "opp"):
            (folder / name).mkdir()

    folder = cached("acl", [unit, Path(__file__), without], fill)
    cann = {"ASCEND_HOME_PATH": str(folder), "ASCEND_OPP_PATH": str(folder / "opp")}
    return {**_environment(folder / "libascendcl.so", switches), **cann}


def cuda(*, without=(), **switches):
    """torch.cuda's real Python code on a fake of its native half, and a fake driver."""
    headers = next(package_folder("nvidia").glob("*/include/cuda.h")).parent
    return _python_device("cuda", "libcuda", "libcuda.so.1", ("-isystem", str(headers)), without, switches)


def cuda_kernel_on_the_host():
    """The native CUDA kernel, built by the C++ compiler. Call it in a process that runs on `cuda()`."""
    driver = Path(os.environ["FAKE_LIBRARY"])
    # The sanitizer stops the process at a misaligned access, as a GPU would.
    flags = ("-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", f"-I{HERE / 'libcudart'}")
    unit = compile_object("cuda_copy", [ROOT / "kernels/kvhal_kernels/csrc/cuda_copy.cu"], flags)
    folder = cached("cuda_copy", [unit, driver], lambda folder: link(folder / "kernel.so", [unit, driver]))
    return folder / "kernel.so"


def musa(*, without=(), **switches):
    """A fake torch_musa and a fake runtime."""
    environment = _python_device("musa", "libmusart", "libmusart.so.4", (), without, switches)
    return {**environment, "PYTHONPATH": f"{HERE / 'musa_site'}{os.pathsep}{environment['PYTHONPATH']}"}


def _python_device(platform, sources, library, flags, without, switches):
    torch = package_folder("torch")
    unit = compile_object(
        sources, [*sources_in("runtime", sources), HERE / "torch_device/exports.cpp"], flags
    )
    torch_flags = ("-isystem", str(torch / "include"), f"-DBUILT_FOR={version('torch')}")
    tensors = compile_object("tensors", [HERE / "torch_device/tensors.cpp"], torch_flags)
    plugin = {"cuda": "tests.fakes.torch_cuda:install", "musa": "torch_musa:_autoload"}[platform]

    def fill(folder):
        link(folder / library, [unit], without)
        link(folder / "libtensors.so", [tensors, torch / "lib/libc10.so"])
        # torch loads the fake as it loads any plug-in, at the end of its own import.
        (about := folder / "fake_device-0.dist-info").mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: fake-device\nVersion: 0\n")
        (about / "entry_points.txt").write_text(f"[torch.backends]\n{platform} = {plugin}\n")

    return _environment(cached(platform, [unit, tensors, Path(__file__), without], fill) / library, switches)


def _environment(library, switches):
    kept = {key: value for key, value in os.environ.items() if key not in _VISIBLE}
    return {
        **kept,
        **{f"FAKE_{name}": str(value) for name, value in switches.items()},
        "FAKE_LIBRARY": str(library),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library.parent), kept.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": os.pathsep.join(map(str, [library.parent, ROOT, ROOT / "backends", ROOT / "kernels"])),
    }


def _refusals(folder, plugin):
    """Whatever else torch_npu links to, other compute operators above all. Success would hide garbage."""
    listing = subprocess.check_output(
        ["nm", "-D", "--undefined-only", plugin / "lib/libtorch_npu.so"], text=True
    )
    text = "".join(
        f'extern "C" __attribute__((weak)) long {name}() {{ return {_refusal(name)}; }}\n'
        for name in re.findall(r" U ((?:acl|rt|Msprof)\w+)", listing)
    )
    compiler("-fPIC", "-c", "-x", "c++", "-", "-o", folder / "refusals.o", text=text)
    return folder / "refusals.o"


def _refusal(name):
    """Describing an operator succeeds, so that the error comes from running it: ACL's "unsupported"."""
    describes = re.match(r"Msprof|acl(Destroy|[SG]etTensor|opSetAttr|opDestroy|mdl)", name)
    return 0 if describes else 207000
