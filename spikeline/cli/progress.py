"""Progress bars on the terminal, and the output of `run` and `ingest`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from spikeline.core.events import Event
    from spikeline.pipeline.report import Report

LOG_INTERVAL_SECONDS = 30  # between progress lines, when standard error is not a terminal
INTERRUPTED_EXIT_STATUS = 130


class ProgressBar:
    """A listener that prints a run's notices and progress to standard error.

    Attributes:
        display: A context manager, within which the bar is drawn.
    """

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = [progress.BarColumn(), progress.TaskProgressColumn(), progress.TextColumn("{task.description}")]
        self.display = progress.Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task_id = self.display.add_task("starting", total=None)
        self._start_time = self._last_log_time = time.monotonic()

    def __call__(self, event: Event) -> None:
        from spikeline.core.events import LagEvent, NoticeEvent

        now = time.monotonic()
        if isinstance(event, NoticeEvent):
            self._console.print(event.text)
        elif isinstance(event, LagEvent):
            text = f"{event.done:,.0f} read-outs, {event}"
            self.display.update(self._task_id, completed=event.done, total=event.total, description=text)
            self._log_periodically(text, now)
        elif not event.done:
            self._start_time = now  # the speed excludes the workers' start-up
        else:
            speed = event.done / (now - self._start_time)
            minutes, seconds = divmod(round((event.total - event.done) / speed), 60)
            text = f"{speed:,.0f} read-outs/s, {minutes // 60}:{minutes % 60:02}:{seconds:02} left"
            self.display.update(self._task_id, completed=event.done, total=event.total, description=text)
            self._log_periodically(f"{event.done / event.total:.0%}, {text}", now)

    def _log_periodically(self, text: str, now: float) -> None:
        if self.display.disable and now > self._last_log_time + LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            self._console.print(text)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Draw a bar labeled `title`, and yield a callback that takes the completed count and the total."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as display:
        task_id = display.add_task(title, total=None)
        yield lambda done, total: display.update(task_id, completed=done, total=total)


def run_with_progress(function: Callable[..., Report], /, **options: Any) -> None:
    """Call `function(**options)` with a progress bar, print its report, and exit with status 1 if a recording fails."""
    from spikeline.cli.watchdog import limit_stop_time
    from spikeline.pipeline.executors.local import has_task_threads
    from spikeline.pipeline.report import RunFailedError
    from spikeline.storage.readers.standard_input import STANDARD_INPUT

    progress_bar, is_live = ProgressBar(), options["inputs"] == [STANDARD_INPUT]
    try:
        with limit_stop_time(ignore_first_interrupt=is_live or options["follow"]), progress_bar.display:
            report = function(**options, listener=progress_bar)
    except KeyboardInterrupt:
        command = "a run with the store as its input" if is_live else "the same command"
        print(f"stopped; {command} goes on from the last commit", file=sys.stderr, flush=True)
        if has_task_threads():  # a normal exit would wait for a stage that may never return
            sys.stdout.flush()
            os._exit(INTERRUPTED_EXIT_STATUS)
        raise typer.Exit(INTERRUPTED_EXIT_STATUS) from None
    except RunFailedError as error:
        report = error.report
        if len(report.failed) == 1 and not report.written and not report.reused:
            raise
    if report.failed and not report.dry_run:  # a plan lists its own failures
        _print_failures(report.failed)
    print(report)
    if report.failed:
        raise typer.Exit(1)


def _print_failures(errors_by_recording: dict[str, str]) -> None:
    rows = [("failed", "reason"), *errors_by_recording.items()]
    width = max(len(name) for name, _ in rows)
    for name, message in rows:
        print(f"{name:{width}}  {message}".replace("\n", "\n" + " " * (width + 2)), file=sys.stderr)
