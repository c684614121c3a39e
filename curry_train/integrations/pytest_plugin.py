"""The `preflight` fixture. Loading this plugin imports no framework, and none of curry's rules."""

from collections.abc import Callable
from typing import Any

import pytest


@pytest.fixture
def preflight() -> Callable[..., Any]:
    """`run_preflight` as a test: it fails with the whole report on an error, or if no assert could look."""

    def run(*args: Any, strict: bool = False, **kwargs: Any) -> Any:
        from curry_train.infra.preflight import run_preflight

        result = run_preflight(*args, **kwargs)
        if result or (strict and result.warnings) or len(result.skipped) == len(result.asserts):
            pytest.fail(str(result), pytrace=False)
        return result

    return run
