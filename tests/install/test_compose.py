"""The Compose file, as Compose itself reads it. No container is started."""

import json

import pytest
import yaml

from kvhal.config import load_settings
from tests.install.machine import ROOT, run
from tests.project.manual import parse_kvhal

PASSWORD = "a p@ss/w:rd"


def config(folder, status=0, **variables):
    command = ("docker-compose", "--file", ROOT / "deploy/compose.yaml", "config")
    return run(*command, cwd=folder, status=status, DOCKER_HOST=f"unix://{folder}/no-engine", **variables)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    ended = config(tmp_path_factory.mktemp("compose"), MODEL="some/model", VALKEY_PASSWORD=PASSWORD)
    assert ended.stderr == ""
    return yaml.safe_load(ended.stdout)["services"]


def settings_in(service, arguments=None):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in service["environment"].items():
            patch.setenv(name, value)
        return load_settings(arguments)


def after(flag, service):
    return service["command"][service["command"].index(flag) + 1]


def test_the_three_find_each_other(services):
    vllm, sidecar, valkey = (services[name] for name in ("vllm", "sidecar", "valkey"))
    transfer = json.loads(after("--kv-transfer-config", vllm))
    assert transfer["kv_connector"] == "KVHalConnector"
    engine, cache = settings_in(vllm, transfer.get("kv_connector_extra_config")), settings_in(sidecar)
    assert (engine.server, cache.memory_size) == (cache.server, 8 << 30)
    assert str(cache.server.parent) in str(sidecar["volumes"][0])
    assert sidecar["volumes"][0] in vllm["volumes"]
    assert cache.remote_url.addresses == [("valkey", 6379)]
    assert cache.remote_url.password == after("--requirepass", valkey) == PASSWORD
    assert set(valkey["networks"]) <= set(sidecar["networks"])
    assert (ROOT / vllm["build"]["context"] / vllm["build"]["dockerfile"]).is_file()


def test_only_two_ports_are_published_and_on_loopback(services):
    def published(port):
        """Compose 1 keeps the short form."""
        return port if isinstance(port, str) else "{host_ip}:{published}:{target}/{protocol}".format(**port)

    status_port = parse_kvhal(services["sidecar"]["command"][1:]).http_port
    ports = [published(port) for service in services.values() for port in service.get("ports", [])]
    assert sorted(ports) == ["127.0.0.1:8000:8000/tcp", f"127.0.0.1:9410:{status_port}/tcp"]
    assert [name for name, service in services.items() if "network_mode" in service] == []


def test_there_is_no_default_password(tmp_path):
    assert "choose a password for Valkey" in config(tmp_path, 1, MODEL="m", VALKEY_PASSWORD="").stderr
