"""These tests run on whichever adapter wgpu finds, be that a GPU or Mesa's lavapipe."""

import functools
import os

import pytest
from machines import Machine

import tilecore
from tilecore.errors import UnsupportedError
from tilecore.targets import resolve_target


@functools.cache
def why_not():
    try:
        resolve_target("webgpu")
    except tilecore.TileError as error:
        return error.message
    return None


def lacking(reason):
    """CI sets TILECORE_REQUIRE_WEBGPU, so that a broken driver fails these tests and does not skip them."""
    (pytest.fail if os.environ.get("TILECORE_REQUIRE_WEBGPU") else pytest.skip)(reason)


@pytest.fixture
def webgpu():
    if why_not():
        lacking(why_not())
    return Machine("webgpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except UnsupportedError as error:
        if "which webgpu lacks" in error.message:
            lacking(error.message)
        raise
