"""No module imports itself by way of others, not even for type checking or inside a function."""

import grimp


def circles(graph):
    """The modules that lie on one."""
    return sorted(
        module
        for module in graph.modules
        if any(graph.chain_exists(other, module) for other in graph.find_modules_directly_imported_by(module))
    )


def test_no_import_runs_in_a_circle():
    assert circles(grimp.build_graph("kvhal", "kvhal_backends", "kvhal_kernels", cache_dir=None)) == []


def test_a_circle_would_be_seen(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "first": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from ring import second",
        "second": "def late():\n    from ring import first",
        "user": "from ring import first",
    }
    (tmp_path / "ring").mkdir()
    for name, source in sources.items():
        (tmp_path / "ring" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert circles(grimp.build_graph("ring", cache_dir=None)) == ["ring.first", "ring.second"]
