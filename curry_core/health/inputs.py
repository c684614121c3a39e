"""Which of a model's inputs are worth probing, and when."""

import re

FIRST_PROBE = 40
_NOT_CONTENT = re.compile(
    r"mask|label|target|position|segment|type_ids|length|index|edge|adj|weight|key|rng|action|^y$", re.I
)


def is_content(name: str) -> bool:
    """Masks, positions and labels go with another input; shuffling them alone measures nothing.

    A critic's actions are left out too: they are meant to move its value only slightly.
    """
    return not _NOT_CONTENT.search(name)
