"""Commands, their flags and the keys of their JSON, and the settings."""

import argparse
import contextlib
import json

import pytest

from kvhal.cli import main
from tests.released.fake_vllm import serve
from tests.released.shapes import command_facts, run_json
from tests.released.snapshots import INPUTS

SPELLINGS = {
    "memory_size": ["8GiB", "8 GB", "8G", "512mi", "4096000B"],
    "disk_path": ["/kv", '["/disk1/kv", "/disk2/kv"]'],
    "disk_size": ["2 TB"],
    "disk_direct": ["true", "yes", "on", "1", "false", "no", "off", "0"],
    "remote_url": ["valkey://host", "rediss://host:1/3", "valkey+cluster://a:1,b:2", "mooncake://host"],
    "server": ["/run/kvhal/socket"],
    "transfer_mode": ["auto", "worker", "server"],
    "transfer": ["native"],
    "platform": ["cpu"],
    "chunk_tokens": ["512"],
    "save_decode": ["true"],
    "timeout": ["500ms", "3s", "2min", "1h"],
    "namespace": ["010"],
    "sparse": ["true", "false", '{"budget_tokens": 2048}'],
}


class ParserBuiltError(Exception):
    pass


def parser_for(*words):
    def stop(parser, *_):
        raise ParserBuiltError(parser)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        with pytest.raises(ParserBuiltError) as raised:
            main(words)
    return raised.value.args[0]


def subcommands(parser):
    chosen = (action.choices for action in parser._actions if action.nargs == argparse.PARSER)
    return next(chosen, {})


def parser_facts(parser):
    yield f"{parser.prog}: exists"
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            continue
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            facts = [f"takes {choice}" for choice in action.choices or ()]
            facts += ["takes no value"] * (action.nargs in (0, "?", "*"))
            facts += ["takes a value"] * (action.nargs != 0)
            facts += ["may be repeated"] * isinstance(action, argparse._AppendAction)
            if action.default not in (None, argparse.SUPPRESS):
                facts.append(f"defaults to {action.default!r}")
            yield from (f"{parser.prog}: {name} {fact}" for fact in facts)
            if action.required:
                yield f"{parser.prog}: requires {name}"
    for command in subcommands(parser).values():
        yield from parser_facts(command)


def flag_facts():
    """A command's flags are added only when it is the one that runs."""
    for name in subcommands(parser_for()):
        yield from parser_facts(parser_for(name))


def setting_facts(folder):
    for key, row in run_json("config")["settings"].items():
        yield f"setting {key}: defaults to {json.dumps(row['value'])}"
    for key, spellings in SPELLINGS.items():
        needed = {"disk_size": {"disk_path": "/kv"}, "transfer_mode": {"server": "/socket"}}.get(key, {})
        for text in spellings:
            given = needed | {key: json.loads(text) if text[0] in "[{" else text}
            (file := folder / "settings.yaml").write_text(json.dumps(given))
            sources = {
                "an argument": ({}, ["--extra-config", json.dumps(given)]),
                "the file": ({"KVHAL_CONFIG_FILE": str(file)}, []),
                "a variable": ({f"KVHAL_{k.upper()}": v for k, v in (needed | {key: text}).items()}, []),
            }
            for source, (variables, words) in sources.items():
                with pytest.MonkeyPatch.context() as patch, contextlib.suppress(AssertionError):
                    for name, value in variables.items():
                        patch.setenv(name, value)
                    value = run_json("config", *words)["settings"][key]["value"]
                    yield f"setting {key}: {text} in {source} is {json.dumps(value)}"


def report_facts(folder):
    small = ["--platform", "cpu", "--size", "32MiB", "--rounds", "1"]
    yield from command_facts("probe")
    yield from command_facts("conform", "--platform", "sim", "--kernel", "torch")
    yield from command_facts("config", "--extra-config", '{"namespace": "any"}')
    sizes = ["--memory-size", "1GiB", "--disk-size", "1GiB", "--remote-size", "1GiB"]
    yield from command_facts("size", INPUTS / "model", "--tokens", "512", *sizes)
    yield from command_facts("bench kernels", *small)
    yield from command_facts("bench tiers", *small, "--disk-path", folder)
    with serve() as url:
        yield from command_facts("verify", url, "--reset")
        yield from command_facts("bench serve", url, "--reset", "--rounds", "1")


def facts(folder):
    return [*flag_facts(), *setting_facts(folder), *report_facts(folder)]
