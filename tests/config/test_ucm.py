from pathlib import Path

import pytest
import yaml

from kvhal import SetupError
from kvhal.config import Settings, load_settings
from kvhal.config.remote_url import RemoteUrl
from kvhal.config.settings import resolve

A = (Path("/a"),)


def ucm(name="UcmPipelineStore", **config):
    return {"ucm_connectors": [{"ucm_connector_name": name, "ucm_connector_config": config}]}


@pytest.fixture(params=["file", "variable", "inline"])
def give(request, tmp_path, monkeypatch):
    def give(content):
        (file := tmp_path / "ucm.yaml").write_text(yaml.safe_dump(content))
        if request.param == "variable":
            monkeypatch.setenv("UCM_CONFIG_FILE", str(file))
        return {"file": {"UCM_CONFIG_FILE": str(file)}, "variable": {}, "inline": content}[request.param]

    return give


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({}, Settings()),
        (ucm("UcmNfsStore", storage_backends="/a:/b:"), Settings(disk_path=(Path("/a"), Path("/b")))),
        (ucm("UcmNfsStore", storage_backends=["/a"])["ucm_connectors"][0], Settings(disk_path=A)),
        (ucm(store_pipeline="posix", storage_backends="/a", posix_capacity_gb=0), Settings(disk_path=A)),
        (ucm(store_pipeline="Cache|Empty", storage_backends="/a") | {"ucm_sparse_config": {}}, Settings()),
        (
            ucm(
                store_pipeline="Cache|Posix",
                storage_backends="/a",
                io_direct=True,
                cache_buffer_capacity_gb=2,
                posix_capacity_gb=8,
                timeout_ms=30000,
            ),
            Settings(2 << 30, A, 8 << 30, True, timeout=30),
        ),
        (
            ucm(
                store_pipeline="Mooncake|Posix",
                storage_backends="/a",
                master_server_address="m:1",
                global_segment_size_gb=30,
            ),
            Settings(disk_path=A, remote_url=RemoteUrl("mooncake://m:1?global_segment_size=32212254720")),
        ),
    ],
)
def test_ucms_keys_give_kvhals_settings(give, content, expected):
    assert load_settings(give(content)) == expected


def test_kvhals_own_keys_stand_beside_them_and_win(give):
    arguments = give(ucm("UcmNfsStore", storage_backends="/b", timeout_ms=500)) | {"disk_path": "/a"}
    assert load_settings(arguments) == Settings(disk_path=A, timeout=0.5)


def test_each_key_with_no_effect_is_noted(give):
    idle = {"posix_gc_enable": True, "waiting_queue_depth": 16, "posix_lookup_concurrency": 8, "io_drect": 1}
    outer = {"enable_event_sync": True, "use_layerwise": True, "metrics_config_path": "/m"}
    (note,) = resolve(give(ucm("UcmNfsStore", storage_backends="/a", **idle) | outer), "here").notes
    assert set(note.partition(": ")[2].split(", ")) == (idle | outer).keys() - {"io_drect"} | {
        "io_drect (did you mean io_direct?)"
    }


def test_a_misspelt_key_beside_the_file_suggests_the_nearest(use_file):
    file = str(use_file("", "ucm"))
    assert "(did you mean memory_size?)" in resolve({"UCM_CONFIG_FILE": file, "memory_sise": 1}, "").notes[0]
    assert "(did you mean UCM_CONFIG_FILE?)" in resolve({"ucm_config_file": file}, "").notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            ({"ucm_sparse_config": {method: {}}}, f"ucm_sparse_config in .* {method} is refused; remove")
            for method in ("KVStarMultiStep", "ESA")
        ),
        ({"ucm_connectors": ucm()["ucm_connectors"] * 2}, "ucm_connectors in .* a list of one entry"),
        ({"ucm_connectors": ucm()["ucm_connectors"][0]}, "starts with `- ucm_connector_name:`"),
        ({"ucm_connectors": [{"ucm_connector_config": {}}]}, "has no ucm_connector_name"),
        (ucm("UcmDramStore"), "'UcmDramStore': kvhal has no such store"),
        (ucm(), "has no store_pipeline"),
        (ucm(store_pipeline="Cache|Ds3fs"), "store_pipeline in .*Ds3fs.*only the stages"),
        (ucm(store_pipeline="Cache|Posix"), "has no storage_backends"),
        (ucm(store_pipeline="Mooncake"), "set master_server_address"),
        (ucm("UcmNfsStore", storage_backends="nfs://h/kv"), "mount the share"),
        (ucm("UcmNfsStore", storage_backends="/a", io_direct="maybe"), "io_direct in .*true or false"),
    ],
)
def test_what_cannot_work_is_refused_by_name(give, content, message):
    with pytest.raises(SetupError, match=message):
        load_settings(give(content))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_a_space_in_its_name_is_read(tmp_path, encoding):
    text = "# café\n" + yaml.safe_dump(ucm("UcmNfsStore", storage_backends="/a"))
    (file := tmp_path / "ucm (copy 2).yaml").write_text(text, encoding, newline="\r\n")
    assert load_settings({"UCM_CONFIG_FILE": str(file)}) == Settings(disk_path=A)
