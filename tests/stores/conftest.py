import contextlib

import pytest

from tests.engine.conftest import cpu, one_torch_thread, open_rig  # noqa: F401


@pytest.fixture
def enter():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
