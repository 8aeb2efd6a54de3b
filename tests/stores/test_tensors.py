import pytest
import safetensors
import torch

from kvhal import TensorStore
from kvhal.engine.tensors import _DTYPES
from kvhal.format import record
from tests.engine.rig import records_in
from tests.stores.servers import Valkey


def test_the_safetensors_library_reads_every_payload(cpu, tmp_path):
    with TensorStore(cpu, disk_path=tmp_path) as store:
        for code, dtype in _DTYPES.items():
            store.put("name", tensor := torch.arange(6).view(2, 3).to(getattr(torch, dtype)))
            sealed = records_in(tmp_path)[0].read_bytes()
            payload = sealed[record.HEADER_BYTES :][: record.claimed_payload_bytes(sealed)]
            data = bytes(tensor.view(-1).view(torch.uint8).tolist())
            assert safetensors.deserialize(payload) == [
                ("tensor", {"dtype": code, "shape": [2, 3], "data": data})
            ]


def test_tensors_are_shared_through_valkey_and_outlive_it_on_disk(cpu, enter, tmp_path):
    server, tensor = enter(Valkey()), torch.rand(3, 500_000)
    writer = enter(TensorStore(cpu, remote_url=server.url, disk_path=tmp_path, timeout="3s"))
    reader = enter(TensorStore(cpu, remote_url=server.url, timeout="3s"))
    for value in (tensor, tensor[0, :5], tensor + 1):
        writer.put("name", value)
        assert torch.equal(reader.get("name"), value)
    server.kill()
    assert reader.get("name") is None
    with pytest.raises(OSError, match=r"^the valkey tier failed"):
        writer.put("name", tensor)
    assert torch.equal(writer.get("name"), tensor)
