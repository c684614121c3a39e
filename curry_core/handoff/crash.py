"""What a backend knows about a crash in a tensor operation."""

from dataclasses import dataclass, field

from curry_core.source import Location
from curry_core.trace import Op


@dataclass(frozen=True)
class OutOfRange:
    operand: int
    found: float
    highest: int  # the range starts at 0

    def __str__(self) -> str:
        return f"{self.found:g} is outside the range from 0 to {self.highest}"


@dataclass
class Crash:
    error: BaseException
    op: Op  # the one that raised; it has no outputs
    earlier: list[Op] = field(default_factory=list)  # of batches that passed
    known_cause: tuple[str, str, Location | None] | None = None  # what happened, the fix, where: a donated buffer, say

    out_of_range: OutOfRange | None = None

    def is_behind(self, error: BaseException | None) -> bool:
        """Whether it caused the error that ended the script. Some launchers exit without showing one."""
        if error is None:
            return True
        for _ in range(10):
            if error is None or error is self.error:
                break
            error = error.__cause__ or error.__context__
        return error is self.error
