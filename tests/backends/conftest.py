"""Fixtures for the tests that run on a fake. Outside one, torch may not even be importable."""

import os

import pytest


@pytest.fixture(scope="session")
def backend():
    from kvhal.hal.registry import backends

    return backends()[os.environ["FAKE_PLATFORM"]]


@pytest.fixture(scope="session")
def device(backend):
    """Not the first, so that a call made without selecting it goes wrong."""
    return backend.open(1)
