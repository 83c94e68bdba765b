"""One error seen in a log, and the stage that it shows."""

import re
from dataclasses import dataclass, field

from safeserve.diagnosis import fixes, patterns, platforms
from safeserve.diagnosis.frames import (
    FAINT_FRAMES,
    FRAMES,
    INNER_FRAMES,
    NARROWER_FRAMES,
    PINNING_FRAMES,
    STAGE_IN_PHASE,
    TRAINER_FRAMES,
    VLLM_FILE,
    by_frames,
)
from safeserve.diagnosis.sites import site_in
from safeserve.diagnosis.stages import Diagnosis, FailureDetail, LogFact, Phase, Stage
from safeserve.diagnosis.templates import Signature, signs_in
from safeserve.units import shorten

_LONGEST_TEXT = 4000
# After a file and a line, as GCC, Clang and nvcc write it.
_COMPILER_ERROR = re.compile(r"(?:\d:|\d\):) (?:fatal |catastrophic )?(error\b.*)")


def recognise(text: str) -> Signature | None:
    text = " ".join(text.split())
    if text == platforms.KILLED.template:
        return platforms.KILLED
    return next((signature for signature in patterns.SIGNATURES if signature.read(text) is not None), None)


@dataclass
class Failure:
    process: str
    before: Diagnosis  # what the start had logged by then
    declared: bool  # its process said that it is fatal
    in_traceback: bool
    frames: dict[str, str]  # function and file names, each with its line of the log
    pieces: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    signature: Signature | None = None

    def add(self, message: str, line: str) -> None:
        """Take one more line of the error's text, which a terminal may have wrapped at a space or inside a word."""
        self.pieces.append(message[:_LONGEST_TEXT])
        self.lines.append(line)
        if not self.is_memory:
            self.signature = next(filter(None, map(recognise, self._readings())), None)

    def _readings(self) -> list[str]:
        spaced = re.sub(r"\s+", " ", " ".join(self.pieces))
        return [spaced, "".join(self.pieces)] if len(self.pieces) > 1 else [spaced]

    @property
    def phase(self) -> Phase:
        return self.before.phase

    @property
    def is_memory(self) -> bool:
        return self.signature is not None and self.signature.stage.is_memory

    @property
    def is_wrapper(self) -> bool:
        return self.signature is None and any(words in self.pieces[0] for words in patterns.WRAPPERS)

    @property
    def may_be_client_text(self) -> bool:
        """Bare text in the log of a running server, which a request could have put there."""
        return self.phase is Phase.SERVING and not self.declared and not self.in_traceback

    @property
    def is_bad_request(self) -> bool:
        """A running server logs these and goes on. One may quote the request, but no OOM is a ValueError."""
        quotes = self.pieces[0].lstrip().startswith("ValueError")
        serving = self.phase is Phase.SERVING or any(
            name.startswith("create_") and "completion" in name for name in self.frames
        )
        return serving and not self.declared and (quotes or not self.signature)

    @property
    def compiler_error(self) -> str | None:
        return next((shorten(found[1]) for piece in self.pieces if (found := _COMPILER_ERROR.search(piece))), None)

    def stated(self) -> Diagnosis:
        """The figures and signs in the error's own text."""
        figures, signs = dict[str, float](), set[LogFact]()
        for text in reversed(self._readings()):
            for row in patterns.FIGURES:
                figures |= row.read(text) or {}
            signs |= signs_in(text, patterns.HINTS)
        return Diagnosis(Stage.NONE, figures, signs=frozenset(signs))

    def diagnose(self, other_frames: dict[str, str]) -> Diagnosis:
        signature = self.signature or Signature("", Stage.NOT_MEMORY)
        stage, part, frames = signature.stage, signature.part, list[str]()
        if narrower := by_frames(NARROWER_FRAMES.get(stage, ()), self.frames) or self._pinning():
            stage, part, frames = narrower
        elif stage in (Stage.UNKNOWN_OOM, Stage.WARMUP):
            stage, placed_part, frames = self._place(stage, part, other_frames)
            part = part or placed_part
        evidence = tuple(shorten(line) for line in dict.fromkeys(frames + self.lines[:3]))
        cause = shorten(" ".join(piece.strip() for piece in self.pieces[:3]))
        fix = fixes.BY_PART.get(part, signature.fix)
        if not self.signature and (error := self.compiler_error):
            cause, fix = error, f"A kernel did not compile, and no memory setting will help. The compiler said: {error}"
        site = site_in(self.frames) or site_in(other_frames) if stage.is_memory else ""
        found = Diagnosis(stage, {}, evidence, part, cause, fix, self.phase, site)
        return found.completed_by(self.stated()).completed_by(self.before)

    def _pinning(self) -> tuple[Stage, FailureDetail, list[str]] | None:
        is_bare_oom = self.signature and self.signature.stage is Stage.UNKNOWN_OOM and not self.signature.part
        from_allocator = "OutOfMemoryError" in self.frames or "tried_bytes" in self.stated().figures
        return by_frames(PINNING_FRAMES, self.frames) if is_bare_oom and not from_allocator else None

    def _place(
        self, stage: Stage, part: FailureDetail, other_frames: dict[str, str]
    ) -> tuple[Stage, FailureDetail, list[str]]:
        """Frames decide first, then the timeline, then what other processes and wrappers show."""
        if stage is Stage.WARMUP:  # vLLM words the sampler's failure alike in the profile run and in the last warm-up.
            profiling = "profile_run" in self.frames or self.phase is Phase.PROFILING
            return Stage.PROFILE if profiling else stage, part, []
        if found := by_frames(INNER_FRAMES + FRAMES, self.frames):
            return found
        if VLLM_FILE not in self.frames and (found := by_frames(TRAINER_FRAMES, self.frames)):
            return found
        # A start has no traffic, so that shows more than the last step of the start which the fragment has kept.
        if "traffic" in other_frames and (
            found := by_frames(FRAMES, self.frames | {"traffic": other_frames["traffic"]})
        ):
            return found
        by_time = STAGE_IN_PHASE.get(self.phase)
        if self.phase in (Phase.PROFILED, Phase.CAPTURED) and self.frames.keys() & {"_dummy_run", "sampler.py"}:
            by_time = Stage.WARMUP if self.phase is Phase.CAPTURED else Stage.GRAPH_CAPTURE
        if by_time and self.phase is not Phase.STARTING:
            is_sized = self.before.figures.keys() & {"available_kv_bytes", "kv_tokens"}
            trial = by_time is Stage.GRAPH_CAPTURE and not is_sized
            return by_time, FailureDetail.CUDAGRAPH_PROFILING if trial else FailureDetail.NONE, []
        return (
            by_frames(INNER_FRAMES + FRAMES, other_frames)
            or by_frames(FAINT_FRAMES, other_frames | self.frames)
            or (by_time or Stage.UNKNOWN_OOM, FailureDetail.NONE, [])
        )


def root_cause(failures: list[Failure]) -> Failure | None:
    """The first fatal error. Later ones are its echoes, and an earlier one that was survived is noise."""
    failures = [failure for failure in failures if "KeyboardInterrupt" not in failure.pieces[0]]
    if not any(failure.is_wrapper or failure.declared for failure in failures):
        failures = [failure for failure in failures if not failure.is_bad_request]
    real = [failure for failure in failures if not failure.is_wrapper]
    for first in real:
        # An exit code of -9 may be vLLM ending its own workers, so it counts only when nothing else explains them.
        if first.signature and first.signature.part is FailureDetail.KILLED:
            continue
        if first.may_be_client_text and any(failure.declared for failure in real):
            continue
        if first.is_memory or first.declared or (first.signature and first.signature.is_fatal):
            # An error raised while handling another is the same failure; the most telling of them speaks for it.
            chain = [failure for failure in real if failure.frames is first.frames]
            return max(chain, key=lambda failure: (failure.is_memory, failure.signature is not None))
    named = [failure for failure in real if failure.signature]
    return next(iter(named or real[-1:] or failures[:1]), None)
