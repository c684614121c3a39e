"""Enforces jaxtyping annotations that carry no decorator: a model's own, and under `curry check` the script's."""

import gc
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

from curry_core.handoff.pin import HandoffError
from curry_core.preflight.facts import Facts
from curry_core.source import Location, is_user_file, user_files, user_frames

CALLS_A_FUNCTION = 64
_NAMES_AXES = re.compile(r"""\b[A-Z]\w+\[\s*[\w.]+,\s*f?["']""")


class Enforcer:
    """A trace function: it sees calls without replacing any of the user's objects."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._signatures: dict[CodeType, Any] = {}
        self._calls: dict[CodeType, int] = {}

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        signature = self._signatures.get(code, self)
        if signature is self:
            signature = self._signatures[code] = self._signature_of(code) if is_user_file(code.co_filename) else None
        if signature is None or self._calls.get(code, 0) > CALLS_A_FUNCTION:
            return None
        self._calls[code] = self._calls.get(code, 0) + 1
        arguments = {name: frame.f_locals.get(name) for name in signature.parameters}
        caller = frame.f_back
        while caller and not is_user_file(caller.f_code.co_filename):
            caller = caller.f_back
        if not self._holds(signature, caller or frame, arguments):
            return None
        frame.f_trace_lines = False
        raised = []

        def on_exit(frame: FrameType, event: str, result: Any) -> Any:
            raised.extend([event] * (event == "exception"))
            if event == "return" and not (raised and result is None):
                self._holds(signature, frame, arguments, result)
            return on_exit

        return on_exit

    def _holds(self, signature: Any, frame: FrameType, *call: Any) -> bool:
        broken = self.facts.broken_contracts = self.facts.broken_contracts or []
        try:
            # Where nothing enforces it, a dict's annotation often describes only some of its entries.
            signature.check(*call, mappings=False)
        except HandoffError as error:
            if not broken:  # later mismatches follow from the first
                broken.append((str(error), Location(frame.f_code.co_filename, frame.f_lineno)))
            return False
        except Exception as error:
            self.facts.lose(error, "shapes")
        return True

    def _signature_of(self, code: CodeType) -> Any:
        from curry_contracts.signature import AnnotationError, Signature
        from curry_core.syntax import has_axis_annotation

        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE) or not has_axis_annotation(code):
            return None
        function = next((f for f in gc.get_referrers(code) if isinstance(f, FunctionType)), None)
        try:
            signature = Signature(function, same_device=False) if function else None
        except AnnotationError as error:
            self.facts.lose(error, "shapes")
            return None
        return signature if signature and (signature.contracts or signature.result) else None


def observe(observation: Any) -> None:
    """Tracing slows all of Python down, so it begins only once a file of the user's names an axis."""

    def consider(file: str) -> None:
        if is_user_file(file) and sys.gettrace() is None and _NAMES_AXES.search("".join(linecache.getlines(file))):
            sys.settrace(Enforcer(observation.facts).on_call)

    for file in [*user_files, *(frame.f_code.co_filename for frame in user_frames())]:
        consider(file)
    sys.addaudithook(lambda event, args: consider(getattr(args[0], "co_filename", "<>")) if event == "exec" else None)


@contextmanager
def enforce_on_model(model: Any, facts: Facts) -> Iterator[None]:
    if "jaxtyping" not in sys.modules:
        yield
        return
    earlier = sys.gettrace()
    sys.settrace(Enforcer(facts).on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
