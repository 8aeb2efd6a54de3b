"""The Triton kernel through every stage of Ascend's compiler but the last, which only CANN has.

triton-ascend is a fork of Triton 3.2, so this also holds the kernel to that release.
"""

import subprocess
from importlib.metadata import files

import pytest
from triton._C.libtriton import ir
from triton.backends.ascend.compiler import AscendBackend, make_ttir, ttir_to_linalg
from triton.backends.compiler import GPUTarget

from tests.triton.hashing import PROGRAMS, hash_source
from tests.triton.interpreted import run_interpreted
from tests.triton.source import source

STAGES = ("auto-multi-buffer", "hfusion-compile", "hivm-compile", "triton-kernel-compile")


def lowered(soc, program, folder):
    """What the last stage would be given, or None if the compiler did not get that far."""
    backend = AscendBackend(GPUTarget("npu", soc, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions, modules = backend.get_codegen_implementation(), backend.get_module_map()
    module = program.make_ir(options, functions, modules, context)
    metadata = {"hash": "0", **vars(options)}
    linalg = ttir_to_linalg(make_ttir(module, metadata, options), metadata, options, named_ops=True)
    (folder / "kernel.mlir").write_text(linalg)
    compiler = next(file for file in files("ascendnpu-ir") if file.match("*/bin/bishengir-compile")).locate()
    flags = [f"--target={soc}", *(f"--enable-{stage}=true" for stage in STAGES), f"--save-temps={folder}"]
    # It always fails, for want of the last stage.
    done = subprocess.run([compiler, "kernel.mlir", *flags, "-o", "kernel"], cwd=folder, capture_output=True)
    print(done.stderr.decode())
    result = folder / "module.hivm.opt.mlir"
    return result.read_text() if result.exists() else None


@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend910_9382"])
@pytest.mark.parametrize(("aligned", "element"), [(True, "int32_t"), (False, "int8_t")])
def test_it_lowers_to_block_transfers(soc, aligned, element, tmp_path):
    text = lowered(soc, source(aligned), tmp_path)
    assert f"call @load_gm_to_ubuf_1d_{element}" in text
    assert f"call @store_ubuf_to_gm_1d_{element}" in text


def test_a_piece_too_large_for_the_chip_does_not_lower(tmp_path):
    assert lowered("Ascend910B3", source(True, piece_bytes=256 << 10), tmp_path) is None


@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend910_9382"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_hash_kernels_lower(soc, program, tmp_path):
    assert "call @store_ubuf_to_gm" in lowered(soc, hash_source(program), tmp_path)


def test_in_the_interpreter():
    run_interpreted("on_sim.py", "-k", "not mapped and not large")
