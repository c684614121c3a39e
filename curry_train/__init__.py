"""curry finds silent faults in training code. Every name here is imported when it is first used."""

from __future__ import annotations

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from curry_contracts.checked import checked as checked
    from curry_core.finding import Finding as Finding
    from curry_core.handoff.pin import HandoffError as HandoffError
    from curry_core.handoff.pin import handoff as handoff
    from curry_core.handoff.pin import scope as scope
    from curry_core.health.flags import Flag as Flag
    from curry_core.health.thresholds import Thresholds as Thresholds
    from curry_train.handoffs import check_shapes as check_shapes
    from curry_train.handoffs import survey as survey
    from curry_train.health import diagnose as diagnose
    from curry_train.health import watch as watch
    from curry_train.infra.preflight import *  # noqa: F403

__version__ = "0.1.0"

_HOMES = {
    "curry_train.infra.preflight": "run_preflight PreflightError PreflightSkipped PreflightWarning "
    "assert_zero_grad_idempotent assert_train_eval_mode_clean assert_input_shape_contract "
    "assert_init_loss_is_reasonable assert_grad_flows_to_inputs assert_no_leak_in_data_pipeline "
    "assert_dropout_off_in_eval assert_optimizer_groups_cover_all_params assert_overfits_single_batch",
    "curry_core.finding": "Finding Severity Skip",
    "curry_core.plugins": "hookimpl",
    "curry_core.preflight.rule": "rule",
    "curry_core.handoff.pin": "handoff scope HandoffError",
    "curry_contracts.checked": "checked",
    "curry_train.handoffs": "survey check_shapes",
    "curry_core.handoff.triple": "Triple",
    "curry_core.health.flags": "Flag",
    "curry_core.health.thresholds": "Thresholds",
    "curry_core.health.run": "FlagRaised",
    "curry_core.record.reader": "RecordError",
    "curry_train.health": "watch diagnose",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'curry_train' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOME_OF[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
