"""Calling one reward on a batch: again if it fails, and then row by row to say where."""

import copy
import logging
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prism_rewards.convention import Reward, RewardError
from prism_rewards.deadline import Overdue, call_within

logger = logging.getLogger("prism")

PAUSE_S = 1.0


@dataclass
class Answer:
    """What one call returned, and what it logged."""

    returned: Any = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    columns: Mapping[str, Sequence[Any]]
    row_numbers: Sequence[int]
    trainer_state: Any
    timeout_s: float

    def ask(self, name: str, reward: Reward) -> Answer:
        """Scores only ever come from the whole batch, since a reward may compare its completions."""
        failures: list[BaseException] = []
        culprits = self.row_numbers
        while len(failures) < 3:
            try:
                answer = self._call(reward, slice(None))
            except (Exception, Overdue) as error:
                failures.append(error)
            else:
                if failures:
                    logger.warning("Reward %r failed and then worked: %s", name, self._cause(failures[0]))
                return answer
            if len(failures) == 1:
                time.sleep(PAUSE_S)
            elif len(failures) == 2 and (row := self._failing_row(reward, type(failures[-1]))) is not None:
                culprits = [row]
                break
        raise RewardError(
            f"reward {name!r} failed on {name_rows(culprits)}: {self._cause(failures[-1])}"
        ) from failures[-1]

    def _call(self, reward: Reward, part: slice) -> Answer:
        """With a copy of its own of each value, so that what a reward edits reaches no other row or reward."""
        answer = Answer()
        arguments = {name: [copy.deepcopy(value) for value in values[part]] for name, values in self.columns.items()}
        context = {
            "trainer_state": copy.copy(self.trainer_state),
            "log_metric": lambda name, value: answer.metrics.append((name, float(value))),
            "log_extra": lambda name, values: answer.extras.__setitem__(name, list(values)),
        }
        answer.returned = call_within(self.timeout_s, reward, arguments | context)
        return answer

    def _failing_row(self, reward: Reward, kind: type[BaseException]) -> int | None:
        """The first that fails in the same way alone."""
        give_up = time.monotonic() + self.timeout_s
        for index, row in enumerate(self.row_numbers):
            if time.monotonic() > give_up:
                break
            try:
                self._call(reward, slice(index, index + 1))
            except (Exception, Overdue) as error:
                if type(error) is kind:
                    return row
        return None

    def _cause(self, error: BaseException) -> str:
        if isinstance(error, Overdue):
            return f"no answer within {self.timeout_s:g} s; fix the hang or raise reward_timeout_s"
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, RewardError) or frame.name == call_within.__name__:
            return str(error)
        return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def name_rows(numbers: Sequence[int]) -> str:
    distinct = sorted(set(numbers))
    listed = ", ".join(map(str, distinct[:16])) + (", ..." if len(distinct) > 16 else "")
    return f"rows {listed}" if len(distinct) > 1 else f"row {listed}"
