import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
VENDOR_WORDS = {"aiter", "ascend", "cann", "cuda", "huawei", "mthreads", "musa", "npu", "nvidia", "rocm"}
# Each of these pickles, or reads code as data.
PICKLERS = (
    r"(_?pickle|cloudpickle|dill|marshal|shelve|torch\.(multiprocessing|load|save))\b"
    r"|multiprocessing\.(?!current_process)|.*ProcessPoolExecutor"
)


def sources(*folders):
    found = {path.relative_to(ROOT): path for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert found
    return {str(name): path.read_text() for name, path in found.items()}


def dotted_names(text):
    """What a file imports, and the attributes that it reads."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def uses(pattern, *folders):
    files = sources(*folders).items()
    return [(file, name) for file, text in files for name in dotted_names(text) if re.match(pattern, name)]


def vendors_in(text):
    return VENDOR_WORDS & {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)}


def test_only_the_vllm_adapters_and_peers_settings_mention_a_vendor():
    assert vendors_in("isCudaReady(torch_npu, MUSADevice, input)") == {"cuda", "npu", "musa"}
    allowed = ("kvhal/connectors/vllm/", "kvhal/config/peers")
    files = [(name, text) for name, text in sources("kvhal").items() if not name.startswith(allowed)]
    assert {name: found for name, text in files if (found := vendors_in(f"{name} {text}"))} == {}


def test_even_they_touch_devices_only_through_the_hal():
    assert uses(r"torch\.(cuda|musa|npu)\b|.*\.is_(cuda|musa|npu)$", "kvhal") == []


def test_nothing_is_pickled():
    assert uses(PICKLERS, "kvhal", "backends", "kernels") == []
