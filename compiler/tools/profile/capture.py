"""Traces a model's calls, and writes the report beside the trace."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax

from compiler.engine.keys import Key, name_of
from compiler.engine.loop import EngineLoop
from compiler.engine.step import Step
from compiler.errors import RequestError, warn
from compiler.lifecycle import refuse_fork
from compiler.lower.program import Program
from compiler.quoting import quote
from compiler.state.rows import Bucket
from compiler.tools.limits import device_limits
from compiler.tools.profile import attribute
from compiler.tools.profile.page import render_page
from compiler.tools.profile.perfetto import add_spec_track
from compiler.tools.profile.places import Places
from compiler.tools.profile.record import describe_run, memory_by_kind
from compiler.tools.profile.report import Located, report_phases, seconds_by_program
from compiler.tools.profile.schedule import read_schedule
from compiler.tools.profile.tables import REPORT_FILE, as_text
from compiler.tools.profile.trace import Event, read_trace


class Profile:
    """After its `with` block, `print` it for the tables, or read `report`, which is what `report.json` holds."""

    def __init__(self, program: Program, loop: EngineLoop, folder: Path) -> None:
        self._program = program
        self._loop = loop
        self._engine = loop.engine
        self._folder = folder
        self._device = self._engine.runner.devices.first
        self._log: list[Step | Key] = []
        self.report: dict[str, Any] = {}

    def __enter__(self) -> Self:
        refuse_fork()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise RequestError(
                f"a profile needs a folder, but a file is in the way of {quote(str(self._folder))}"
            ) from None
        self._limits, self._limits_source = device_limits(self._device, self._program.options.dtype)
        try:
            self._loop.between_steps(self._start)
        except KeyboardInterrupt:  # The engine starts the trace all the same.
            self._loop.between_steps(self._stop)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._loop.between_steps(self._stop)
        finally:
            self._stop()  # Also if the device has failed.
        if kind is None:
            self.report = self._analyse()
            (self._folder / REPORT_FILE).write_text(json.dumps(self.report), encoding="utf-8")
            (self._folder / "report.txt").write_text(str(self), encoding="utf-8")
            (self._folder / "report.html").write_text(render_page(self.report), encoding="utf-8")

    def __str__(self) -> str:
        return as_text(self.report) if self.report else "a profile that has not finished"

    def _start(self) -> None:
        """The trace and the log begin and end together, so that they hold the same steps of a running request."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing every Python call would make the host the bottleneck.
        try:
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True, profiler_options=options)
        except RuntimeError as error:
            raise RequestError(f"cannot start a profile: {error}") from None
        self._log = self._engine.runner.programs.log = []

    def _stop(self) -> None:
        programs = self._engine.runner.programs
        if programs.log is self._log:
            programs.log = None
            jax.profiler.stop_trace()

    def _steps_and_launches(self) -> tuple[list[Step], list[tuple[Key, int | None]]]:
        """Each launch has its step's place, or None if it is warming up."""
        steps: list[Step] = []
        launches: list[tuple[Key, int | None]] = []
        step = None
        for entry in self._log:
            if not isinstance(entry, Step):
                launches.append((entry, step))
            elif entry.rows:
                step = len(steps)
                steps.append(entry)
            else:
                step = None
        return steps, launches

    def _analyse(self) -> dict[str, Any]:
        programs = self._engine.runner.programs
        steps, launches = self._steps_and_launches()
        if not steps:
            warn("the model ran no step inside the profile, so its report is empty")
        file = max(self._folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
        on_gpu = self._device.platform == "gpu"
        trace = read_trace(file, self._device.local_hardware_id if on_gpu else self._device.id)
        if steps and not trace.device:
            warn(
                "the trace holds none of the device's work, so the report is empty; on a GPU the profiler needs "
                "CUPTI, some free memory, and no other profiler"
            )
        if trace.steps_of_other_models:
            warn("another model ran inside the profile, and its time may count as this one's; run them one at a time")
        kernels, others = self._by_step(trace.device, len(steps), launches)
        paths = ((place.path, event) for own in kernels for event, place in own)
        add_spec_track(file.with_name("perfetto_trace.json.gz"), paths)
        return {
            "spec": self._program.spec.name,
            "device": self._device.device_kind,
            **describe_run(self._program, steps, self._device),
            "memory": memory_by_kind(self._program, (programs[key] for key in dict(launches)), self._device),
            "limits": self._limits._asdict(),
            "limits_source": self._limits_source,
            "phases": report_phases(
                self._program, list(zip(steps, kernels, strict=True)), trace.host, others, self._limits
            ),
            "other_programs": seconds_by_program(others),
        }

    def _by_step(
        self, events: list[Event], steps: int, launches: list[tuple[Key, int | None]]
    ) -> tuple[list[list[Located]], list[Event]]:
        """The kernels of each step, and those of programs that are no part of one, such as a user's own."""
        if not steps:
            return [], [event for event in events if event.module]
        kernels: list[list[Located]] = [[] for _ in range(steps)]
        others = []
        step: int | None = 0
        for launch, located in self._locate(events, [key for key, _ in launches]):
            if launch is not None:
                _, step = launches[launch]
            elif located.event.module:  # A copy to or from the host has none, and stays with the step before it.
                others.append(located.event)
                continue
            if step is None:
                others.append(located.event)
            else:
                kernels[step].append(located)
        return kernels, others

    def _locate(self, events: list[Event], keys: list[Key]) -> Iterator[tuple[int | None, Located]]:
        """Each event, with its place in `keys`, the log of launched programs."""
        programs = self._engine.runner.programs
        schedules = {name_of(key): read_schedule(programs[key].as_text() or "") for key in set(keys)}
        buckets = {getattr(key, "bucket", key) for key in keys}
        places = Places(self._program._plan(bucket) for bucket in buckets if isinstance(bucket, Bucket))
        place_of = functools.cache(places.of_scope)
        log = list(map(name_of, keys))
        if self._device.platform == "gpu":
            attributed = attribute.by_schedule(list(attribute.without_overlap(events)), log, schedules)
        else:
            attributed = attribute.by_name(events, log, schedules)
        for event, launch, instruction in attributed:
            name, scope = (instruction.name, instruction.scope) if instruction else ("", "")
            yield launch, Located(event._replace(instruction=name), place_of(scope))
