"""A run's progress: a bar on a terminal, and some twenty lines in a log."""

from typing import Any, Self

from prism_train.display.progress import progress_bar
from prism_train.run.metrics import Metrics, status_line


class StepBar:
    def __init__(self, kind: str, done: int, steps: int, *, show: bool) -> None:
        self._bar, self._steps = progress_bar(show=show), steps
        self._task = self._bar.add_task(kind, total=steps, completed=done, status="")
        self._latest: Metrics = {}  # so that the last evaluation stays on the line

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.__exit__(*error)

    def show(self, metrics: Metrics) -> None:
        bar, step = self._bar, int(metrics["step"] or 0)
        self._latest |= metrics
        bar.update(self._task, completed=step, status=status_line(self._latest))
        due = step == self._steps or step % max(1, self._steps // 20) == 0 or "time/eval_s" in metrics
        if due and not (bar.disable or bar.console.is_terminal):
            left = f"{bar.tasks[0].time_remaining or 0:.0f} s left"
            bar.console.out(f"step {step}/{self._steps}  {left}  {status_line(self._latest)}")
