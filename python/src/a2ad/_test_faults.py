"""The crashes that a test asks for, and what becomes of its agents' errors."""

from dataclasses import dataclass, field

from ._test_ledger import StoredStep


@dataclass
class Faults:
    crash_after: str | int | None
    crash_after_every_step: bool
    raise_errors: bool
    crashes: int = 0
    # These are the errors that have failed a task, if they are not raised.
    errors: list[BaseException] = field(default_factory=list)

    def crashes_after(self, step: StoredStep, is_root: bool) -> bool:
        """Counts the crash, if there is to be one."""
        crashes = self.crash_after_every_step or self.crash_after in (step.name, step.number if is_root else "")
        self.crashes += crashes
        return crashes
