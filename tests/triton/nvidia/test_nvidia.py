import re

import pytest
import triton
from triton.backends.compiler import GPUTarget

from tests import fakes
from tests.triton.hashing import PROGRAMS, hash_source
from tests.triton.interpreted import run_interpreted
from tests.triton.source import source


def test_in_the_interpreter():
    run_interpreted("on_sim.py")


def test_on_the_fake_device():
    run_interpreted("nvidia/on_fake_cuda.py", environment=fakes.cuda())


@pytest.mark.parametrize("architecture", [80, 90, 121])
@pytest.mark.parametrize(("aligned", "access"), [(True, "v4.b32"), (False, "b8")])
def test_it_compiles_with_accesses_as_wide_as_is_safe(architecture, aligned, access, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = triton.compile(source(aligned), target=GPUTarget("cuda", architecture, 32))
    ptx = compiled.asm["ptx"]
    assert f".target sm_{architecture}" in ptx
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert set(re.findall(r"\bst\.global\.(\S+)", ptx)) == {access}
    # The other loads read the pointer table.
    assert set(re.findall(r"\bld\.global\.(\S+)", ptx)) == {access, "b64"}


@pytest.mark.parametrize("architecture", [80, 90, 121])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_hash_kernels_compile(architecture, program, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = triton.compile(hash_source(program), target=GPUTarget("cuda", architecture, 32))
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
