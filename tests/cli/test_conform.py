import json

import pytest

from kvhal.cli import main
from kvhal.conformance import cases
from kvhal.conformance.suite import hash_cases
from kvhal.hal import Capability, Copier, State, open_device
from kvhal_backends.sim import SimStream


@pytest.fixture
def few_cases(monkeypatch):
    some = (
        "streams.a_stream_waits_for_another",
        "ipc.both_processes_see_the_same_bytes",
        "copies.dense_blocks",
    )
    monkeypatch.setattr(
        "kvhal.cli.conform.cases", lambda kernel: [case for case in cases(kernel) if case.check.name in some]
    )
    monkeypatch.setattr("kvhal.cli.conform.hash_cases", lambda kernel: [])


def test_json_holds_every_result_for_the_platform_in_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("KVHAL_PLATFORM", "sim")
    assert main(["conform", "--index", "3", "--kernel", "torch", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["platform"], report["index"], report["evidence"]) == ("sim", 3, "simulated")
    names = [case.name for case in (*cases("torch"), *hash_cases("torch"))]
    assert [result["name"] for result in report["results"]] == names
    assert "hashing.latent_vectors[torch]" in names
    assert (report["passed"], report["failed"], report["skipped"]) == (len(names) - 3, 0, 3)


@pytest.mark.usefixtures("few_cases")
def test_a_failure_is_shown_with_its_reason_and_exits_1(monkeypatch, capsys):
    monkeypatch.setenv("KVHAL_PLATFORM", "cpu")
    Copier(open_device("sim"), "torch")  # A kernel's self-test, on its first use, would meet the fault first.
    monkeypatch.setattr(SimStream, "_wait", lambda stream, event: None)
    assert main(["conform", "--platform", "sim", "--kernel", "torch"]) == 1
    shown = capsys.readouterr().out
    assert (
        "FAILED   streams.a_stream_waits_for_another\n           what a stream read after its wait" in shown
    )
    assert "memory_ipc is absent: a simulated device" in shown
    assert shown.endswith("1 passed, 1 failed, 1 skipped\n")


@pytest.mark.usefixtures("few_cases")
@pytest.mark.parametrize(("state", "code"), [(State.ABSENT, 2), (State.BROKEN, 1)])
def test_an_unusable_kernel_asked_for_by_name_never_passes(monkeypatch, capsys, state, code):
    monkeypatch.setitem(
        open_device("sim").loaded_kernels, "torch kernel", (None, Capability(state, "no compiler"))
    )
    assert main(["conform", "--platform", "sim", "--kernel", "torch"]) == code
    assert "no compiler" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--platform", "gpu"], "there is no platform 'gpu'; use one of"),
        (["--platform", "cpu", "--index", "1"], "there is no cpu:1"),
        (["--platform", "cpu", "--kernel", "fats"], "there is no kernel 'fats'; use one of"),
    ],
)
def test_what_does_not_exist_exits_2(capsys, words, message):
    assert main(["conform", *words]) == 2
    assert message in capsys.readouterr().err
