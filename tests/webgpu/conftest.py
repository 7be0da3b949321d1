"""These tests run on whichever adapter wgpu finds, be that a GPU or Mesa's lavapipe."""

import functools
import os

import pytest
from machines import Machine

import tilecore
from tilecore.plugins import registry
from tilecore.targets import resolve_target


@functools.cache
def why_not():
    try:
        resolve_target("webgpu")
    except tilecore.TileError as error:
        return error.message
    return None


@pytest.fixture(autouse=True)
def _installed():
    if "webgpu" not in registry().targets and not os.environ.get("TILECORE_REQUIRE_WEBGPU"):
        pytest.skip("needs plugins/webgpu")


@pytest.fixture
def webgpu():
    """CI sets TILECORE_REQUIRE_WEBGPU, so that a broken driver fails these tests and does not skip them."""
    if why_not():
        (pytest.fail if os.environ.get("TILECORE_REQUIRE_WEBGPU") else pytest.skip)(why_not())
    return Machine("webgpu")
