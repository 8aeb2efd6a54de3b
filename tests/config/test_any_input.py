"""Whatever is given, the result is settings or a `SetupError`, and no message holds a password."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvhal import SetupError
from kvhal.config.peers import lmcache
from kvhal.config.settings import READERS, resolve

ODD = ["", "0", "-1", "1e99", "~x", "[", "{", "fs://", "resp://[", "a\0", "\ud800", "9" * 5000, "²", "|", ":"]
ODD += ["valkey://h", "mooncakestore://m:1", "resp://h:1", "UcmPipelineStore", "Cache|Mooncake|Posix", "/a"]
INNER = ["valkey_database", "valkey_password", "password", "master_server_address", "local_buffer_size"]
INNER += ["store_pipeline", "storage_backends", "timeout_ms", "local_hostname", "ucm_connector_name"]
OUTER = [*READERS, *(f"lmcache.{key}" for key in sorted(lmcache.MARKER_KEYS)), "lmcache.remote_url"]
OUTER += [f"lmcache.mp.{key}" for key in ("host", "port", "server_urls", "mp_transfer_mode")]
OUTER += ["ucm_connectors", "ucm_connector_name", "ucm_connector_config", "ucm_sparse_config"]
plain = st.sampled_from([*ODD, None, True, 0, 5, 0.5, float("nan"), [], [None], [[]], {}])
anything = plain | st.dictionaries(st.sampled_from(INNER), plain, max_size=4)
STORES = [{}, *({"lmcache.remote_url": url} for url in ODD if "://" in url)]


@settings(max_examples=200)
@given(st.sampled_from(STORES), st.dictionaries(st.sampled_from(OUTER), anything, max_size=2), anything)
def test_no_input_gives_a_traceback(store, arguments, inner):
    for more in (
        {"lmcache.extra_config": inner},
        {"ucm_connector_name": "UcmMooncakeStore", "ucm_connector_config": inner},
    ):
        for keys in (store | more, arguments):
            with contextlib.suppress(SetupError):
                assert all(isinstance(note, str) for note in resolve(keys, "here").notes)


@pytest.mark.parametrize("owner", ["kvhal", "lmcache", "ucm"])
@pytest.mark.parametrize(
    "content",
    [
        "remote_url: redis://:hunter2@h:99999",
        "remote_url: redis://:hunter2@h",
        "remote_url: s3://key:hunter2@h",
        "remote_url: hunter2",
        "remote_url:redis://:hunter2@h: 1",
        "remote_url:redis://:hunter2@h: 1\nremote_url:redis://:hunter2@h: 1",
        "chunk_size: redis://:hunter2@h",
        "remote_url: resp://h\nextra_config: {password: [hunter2]}",
        "remote_url: resp://h\nextra_config: {password:hunter2}",
        "extra_config: {password: hunter2}",
        "extra_config: {password: *hunter2}",
        "extra_config: {password: !hunter2! a}",
        """extra_config: '{"password": "hunter2"'""",
        "max_local_cpu_size: {password: hunter2}",
        "ucm_connectors: [{password: hunter2}, {}]",
    ],
)
def test_no_message_holds_a_password(use_file, owner, content):
    use_file(content, owner)
    try:
        said = repr(resolve({}, "here"))
    except SetupError as error:
        said = str(error)
    assert "hunter2" not in said


def test_a_flood_of_keys_gives_one_short_note():
    (note,) = resolve({"lmcache.extra_config": json.dumps({f"k{n}": 1 for n in range(5000)})}, "here").notes
    assert note.endswith("k49 and 4950 more")
