"""Runs a command, and reduces its JSON to keys and types."""

import contextlib
import io
import json

from kvhal.cli import main

# Mappings whose keys depend on the machine, and values that some machines lack.
OPEN_MAPPINGS = {"platforms", "capabilities", "kernels", "hash_kernels"}
MAY_BE_NULL = {"numa_node", "to_host_gb_per_s", "to_device_gb_per_s"}
TYPES = {bool: "a switch", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}


def run_json(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main([*map(str, words), "--json"])
    assert code == 0, output.getvalue()
    return json.loads(output.getvalue())


def json_facts(subject, value, path=""):
    name = path.rpartition(".")[2]
    if path:
        yield f"{subject}: has {path}"
        if value is not None and name not in MAY_BE_NULL:
            yield f"{subject}: {path} is {TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from json_facts(subject, item, f"{path}[]")
    elif isinstance(value, dict) and name != "versions":
        for key, item in value.items():
            yield from json_facts(subject, item, f"{path}.{'*' if name in OPEN_MAPPINGS else key}")


def command_facts(command, *arguments):
    return list(json_facts(f"kvhal {command} --json", run_json(*command.split(), *arguments)))
