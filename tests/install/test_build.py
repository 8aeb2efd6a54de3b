"""What PLATFORM and the compilers at hand put in a wheel."""

import zipfile
from importlib.metadata import PathDistribution

import pytest

from tests.install.machine import ROOT, build_wheel, run, script_nvcc

SOURCES = ROOT / "kernels/kvhal_kernels/csrc"
EVERYWHERE = {
    "msgspec>=0.18",
    "packaging",
    "prometheus-client>=0.18",
    "pyyaml>=6",
    "rich>=13",
    "torch",
    "xxhash>=3",
}


class Wheel:
    def __init__(self, path):
        root = zipfile.Path(path)
        self.about = PathDistribution(next(part for part in root.iterdir() if "dist-info" in part.name))
        self.libraries = {part.name for part in (root / "kvhal_kernels").iterdir() if ".so" in part.name}

    def why_no_cuda(self):
        [reason] = {
            self.about.read_text(f"extra_metadata/{unit.stem}.absent") for unit in SOURCES.glob("*.cu")
        }
        return reason


def libraries(*patterns):
    return {f"lib{source.stem}.so" for pattern in patterns for source in SOURCES.glob(pattern)}


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch, tmp_path):
    """The libraries here are never loaded."""
    (path := tmp_path / "cc").write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done; : >"$2"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CC", str(path))


@pytest.mark.parametrize(
    ("platform", "added"),
    [
        ("cpu", ()),
        ("cuda", ["triton"]),
        ("musa", ()),
        ("ascend", ["torch-npu"]),
        ("ascend-a3", ["torch-npu"]),
    ],
)
def test_each_platform(checkout, tmp_path, platform, added):
    wheel = Wheel(build_wheel(checkout, tmp_path, PLATFORM=platform, CUDACXX=script_nvcc(tmp_path, "sm_80")))
    assert wheel.about.read_text("extra_metadata/platform") == platform
    assert {need for need in wheel.about.requires if "extra ==" not in need} == {*EVERYWHERE, *added}
    assert {"triton; extra == 'cuda'", "torch-npu; extra == 'ascend'"} <= set(wheel.about.requires)
    backends = wheel.about.entry_points.select(group="kvhal.backends").names
    assert backends == {"ascend", "ascend-a3", "cpu", "cuda", "musa", "sim"}
    if platform == "cuda":
        assert (wheel.libraries, wheel.why_no_cuda()) == (libraries("*.c", "*.cu"), None)
    else:
        assert wheel.libraries == libraries("*.c")
        assert f"built with PLATFORM={platform};" in wheel.why_no_cuda()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PLATFORM": "asend"}, "PLATFORM is 'asend'; use one of cpu, cuda, musa, ascend, ascend-a3"),
        ({"PLATFORM": "sim", "NO_NATIVE_EXT": "1"}, "PLATFORM is 'sim'; use one of"),
        ({"NO_NATIVE_EXT": "no"}, "NO_NATIVE_EXT is 'no'; set it to 1"),
    ],
)
def test_an_unknown_value_stops_the_build(checkout, tmp_path, variables, message):
    assert message in build_wheel(checkout, tmp_path, status=1, **variables)


@pytest.mark.parametrize("driver", [True, False])
def test_with_no_platform_the_driver_decides(checkout, tmp_path, driver):
    (library := tmp_path / "libcuda.so.1").write_text("It hides a real one, and does not load.")
    if driver:
        run("cc", "-shared", "-x", "c", "/dev/null", "-o", library, cwd=tmp_path)
    nvcc = script_nvcc(tmp_path, "sm_80")
    wheel = Wheel(build_wheel(checkout, tmp_path, PLATFORM="", CUDACXX=nvcc, LD_LIBRARY_PATH=tmp_path))
    assert wheel.about.read_text("extra_metadata/platform") is None
    assert (libraries("*.cu") <= wheel.libraries) == driver
    assert driver or "no NVIDIA driver" in wheel.why_no_cuda()


@pytest.mark.parametrize(("known", "built"), [("75 80 86 90", "80 90"), ("80 90 100 120 121", "80 90 121")])
def test_nvcc_is_asked_only_for_what_it_knows(checkout, tmp_path, known, built):
    nvcc = script_nvcc(tmp_path, *(f"sm_{number}" for number in known.split()))
    with zipfile.ZipFile(build_wheel(checkout, tmp_path, PLATFORM="cuda", CUDACXX=nvcc)) as wheel:
        arguments = wheel.read(f"kvhal_kernels/{min(libraries('*.cu'))}").decode().split()
    codes = [word.partition(",code=")[2] for word in arguments if word.startswith("-gencode")]
    assert codes == [*(f"sm_{number}" for number in built.split()), "compute_80"]
    assert "--cudart=static" in arguments


@pytest.mark.parametrize(
    ("nvcc", "reason"),
    [("no-nvcc", "no CUDA compiler was found"), ("false", "could not compile it"), ("true", "knew no sm_80")],
)
def test_an_unusable_nvcc_costs_only_its_own_library(checkout, tmp_path, nvcc, reason):
    wheel = Wheel(build_wheel(checkout, tmp_path, PLATFORM="cuda", CUDACXX=nvcc))
    assert wheel.libraries == libraries("*.c")
    assert reason in wheel.why_no_cuda()


def test_compilers_for_different_processors_stop_the_build(checkout, tmp_path):
    def compiler(name, elf_machine):
        (tmp_path / f"{name}.so").write_bytes(bytes(18) + elf_machine.to_bytes(2, "little"))
        (path := tmp_path / name).write_text(
            '#!/bin/sh\n[ "$1" != --list-gpu-code ] || exec echo sm_80\n'
            'while [ "$1" != -o ]; do shift; done; cp "$0.so" "$2"\n'
        )
        path.chmod(0o755)
        return path

    compilers = {"CC": compiler("arm", 183), "CUDACXX": compiler("x86", 62)}
    shown = build_wheel(checkout, tmp_path, status=1, PLATFORM="cuda", **compilers)
    assert "CC and CUDACXX build for different processors" in shown
