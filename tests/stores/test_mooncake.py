import json
import subprocess
import sys
from pathlib import Path

import pytest

from kvhal import SetupError
from kvhal.tiers import RemoteUrl
from kvhal.tiers.mooncake_config import read_config
from tests.stores.servers import in_own_network

FILE = {
    "local_hostname": "node1",
    "metadata_server": "http://m:8080/metadata",
    "master_server_address": "m:1",
}


def test_against_the_real_store():
    """Mooncake's clients listen on every interface, so these cases get a network of their own."""
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-rP", "--tb=short", "--show-capture=stdout"]
    run = subprocess.run(
        in_own_network([*command, here / "mooncake_cases.py"]),
        cwd=here.parents[1],
        capture_output=True,
        text=True,
    )
    print(run.stdout, run.stderr[-3000:])
    assert run.returncode == 0


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(url, content=None):
        monkeypatch.delenv("MOONCAKE_CONFIG_PATH", raising=False)
        if content is not None:
            file = tmp_path / "mooncake.json"
            file.write_text(content if isinstance(content, str) else json.dumps(content))
            monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file))
        return vars(read_config(RemoteUrl(url)))

    return configure


def test_a_file_has_mooncakes_defaults(configure, caplog):
    assert configure("mooncake://", {**FILE, "device_name": None, "mode": "embedded"}) == {
        **FILE,
        "protocol": "tcp",
        "device_name": "",
        "global_segment_size": 3355443200,
        "local_buffer_size": 1 << 30,
        "tenant_id": "",
    }
    assert "does not use 'mode'" in caplog.text


def test_a_url_alone_lends_nothing(configure):
    config = configure("mooncake://[::1]")
    assert (config["master_server_address"], config["global_segment_size"]) == ("[::1]:50051", 0)
    assert config["metadata_server"] == "P2PHANDSHAKE"


def test_the_url_wins_over_the_file(configure):
    options = "metadata_server=etcd://e:2379&protocol=EFA&device_name=mlx5_0,mlx5_1&global_segment_size=0"
    content = {
        **FILE,
        "protocol": "rdma",
        "global_segment_size": "4gb",
        "local_buffer_size": 7,
        "tenant_id": "t",
    }
    assert configure(f"mooncake://other:2?{options}", content) == {
        "master_server_address": "other:2",
        "local_hostname": "node1",
        "metadata_server": "etcd://e:2379",
        "protocol": "efa",
        "device_name": "mlx5_0,mlx5_1",
        "global_segment_size": 0,
        "local_buffer_size": 7,
        "tenant_id": "t",
    }


@pytest.mark.parametrize(
    ("given", "size_bytes"),
    [
        (0, 0),
        ("4096", 4096),
        (1e9, 10**9),
        ("4gb", 4 << 30),
        ("1.5 MB", 3 << 19),
        ("2GiB", 2 << 30),
        ("9b", 9),
    ],
)
def test_sizes_mean_what_they_do_to_mooncake(configure, given, size_bytes):
    assert configure("mooncake://", {**FILE, "local_buffer_size": given})["local_buffer_size"] == size_bytes


@pytest.mark.parametrize(
    ("url", "content", "message"),
    [
        ("mooncake://", None, "names no master"),
        ("mooncake://", {}, "names no master"),
        ("mooncake://:s3cr3t@m", None, "no login"),
        ("mooncake://m,n", None, "second host"),
        ("mooncake+tls://m", None, "write mooncake://"),
        ("mooncake://m?protocl=s3cr3t", None, "unknown option; mooncake takes local_hostname"),
        ("mooncake://m?global_segment_size=-1", None, "global_segment_size is wrong"),
        ("mooncake://m?local_hostname=%00", None, "local_hostname is wrong"),
        ("mooncake://m?protocol=Ascend", None, "protocol is ascend, .* use tcp or rdma"),
        ("mooncake://m", {"protocol": "ascend"}, "protocol is ascend"),
        ("mooncake://m", "{", "MOONCAKE_CONFIG_PATH .* not JSON"),
        pytest.param("mooncake://m", "[" * 100_000, "not JSON", id="nested"),
        ("mooncake://m", [], "one object"),
        ("mooncake://m", {"protocol": ["tcp"]}, "protocol is wrong"),
        ("mooncake://m", {"device_name": "\ud800"}, "device_name is wrong"),
        ("mooncake://m", {"local_buffer_size": "9" * 30}, "local_buffer_size is wrong"),
    ],
)
def test_bad_settings_are_refused(configure, url, content, message):
    with pytest.raises(SetupError, match=message) as raised:
        configure(url, content)
    assert "s3cr3t" not in str(raised.value)


def test_a_missing_file_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "absent"))
    with pytest.raises(SetupError, match="absent: it cannot be read"):
        read_config(RemoteUrl("mooncake://m"))
