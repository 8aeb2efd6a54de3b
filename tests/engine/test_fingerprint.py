import json
import random
import shutil
import struct

import pytest
import torch

from kvhal import SetupError, fingerprint

SIZES = {"embedding": 100_000, "norm": 10, "empty": 0, "head": 12_289}
TENSORS = {name: random.Random(name).randbytes(size) for name, size in SIZES.items()}


def safetensors(tensors, dtype="U8", **metadata):
    header, start = {"__metadata__": metadata}, 0
    for name, data in tensors.items():
        header[name] = {"dtype": dtype, "shape": [len(data)], "data_offsets": [start, start + len(data)]}
        start += len(data)
    return with_header(json.dumps(header).encode()) + b"".join(tensors.values())


def with_header(header):
    return struct.pack("<Q", len(header)) + header


@pytest.fixture
def of(tmp_path):
    def of(content, name="model.safetensors"):
        (tmp_path / name).write_bytes(content)
        return fingerprint(tmp_path / name)

    return of


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def test_paths_file_names_shards_and_other_files_play_no_part(of, tmp_path):
    whole, folder = of(safetensors(TENSORS)), tmp_path / "sharded é"
    folder.mkdir()
    for number, name in enumerate(reversed(TENSORS)):
        (folder / f"{number}.safetensors").write_bytes(safetensors({name: TENSORS[name]}, note=name))
    for name in ("README.md", "optimizer.pt", "training_args.bin", "._0.safetensors"):
        (folder / name).write_text("not weights")
    assert fingerprint(folder) == fingerprint(str(shutil.copytree(folder, tmp_path / "copy"))) == whole


def test_every_tensor_is_sampled_at_its_start_middle_and_end(of):
    variants = [
        {**TENSORS, name: flipped(data, at)}
        for name, data in TENSORS.items()
        for at in (0, len(data) // 2, -1)
        if data
    ]
    variants += [TENSORS, {name.upper(): data for name, data in TENSORS.items()}]
    on_disk = {of(safetensors(tensors)) for tensors in variants} | {of(safetensors(TENSORS, "I8"))}
    assert len(on_disk) == len(variants) + 1
    loaded = [
        {name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in tensors.items() if data}
        for tensors in variants
    ]
    assert len(set(map(fingerprint, loaded))) == len(variants)


def test_an_edit_between_the_samples_is_missed_as_documented(of):
    edited = {**TENSORS, "embedding": flipped(TENSORS["embedding"], 20_000)}
    assert of(safetensors(edited)) == of(safetensors(TENSORS))


def test_other_formats_are_sampled_all_through(of):
    data = random.Random(0).randbytes(5 << 20)
    variants = [data, flipped(data, 0), flipped(data, -1), data[:3_000_000] + bytes(9000) + data[3_009_000:]]
    assert len({of(variant, "model.bin") for variant in variants}) == 4
    assert of(data, "a.bin") == of(data, "b.gguf")


def test_tensors_count_by_value_not_by_strides_or_order():
    weight = torch.arange(12.0).view(3, 4)
    odd = {"scalar": torch.tensor(1.5), "none": torch.empty(0, 3), "lone": weight[:1, 0], "bool": weight > 3}
    plain = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in odd.items()}
    assert fingerprint({"w": weight.T, **odd}) == fingerprint({**plain, "w": weight.T.contiguous()})
    assert fingerprint({"w": weight}) != fingerprint({"w": weight.view(torch.int32)})


BAD_FILES = {
    "empty": b"",
    "a Git LFS pointer": b"version 1\noid sha256:0\nsize 12\n",
    "cut short": safetensors(TENSORS)[:-1],
    "not JSON": with_header(b"\xff{"),
    "a list": with_header(b"[1]"),
    "nested deep": with_header(b"[" * 100_000),
    "no offsets": with_header(b'{"w": {}}'),
    "fractions": with_header(b'{"w": {"dtype": "U8", "shape": [], "data_offsets": [0, 0.5]}}') + b"x",
    "backwards": with_header(b'{"w": {"dtype": "U8", "shape": [], "data_offsets": [1, 0]}}') + b"x",
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named(of, kind):
    with pytest.raises(SetupError, match=r"model\.safetensors is not a safetensors file"):
        of(BAD_FILES[kind])


def test_what_holds_no_weights_is_refused(tmp_path):
    for weights, message in [
        (tmp_path, "there are no weights"),
        ({}, "there are no weights"),
        (tmp_path / "absent", "cannot read the weights"),
        ({"w": torch.empty(1, device="meta")}, "has no data"),
        ({"w": "text"}, "give only tensors"),
    ]:
        with pytest.raises(SetupError, match=message):
            fingerprint(weights)
