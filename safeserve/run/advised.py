"""Commands to suggest, and how a message or an error ends with them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from safeserve.errors import SafeserveError, Suggestion
from safeserve.run.invocation import Printed


@dataclass(frozen=True)
class Advised:
    text: str
    flags: tuple[str, ...]  # to add to the command as it was given, where adding is enough
    with_safeserve: Printed
    plain: Printed
    length: int | None
    is_guess: bool
    meets_the_goals: bool = False  # There are some, and this one server is expected to hold the whole load within them.
    is_remedy: bool = False  # It is what `safeserve` would make of the command by itself.


@dataclass(frozen=True)
class Advice:
    commands: Sequence[Advised] = ()  # The one to type comes first.
    otherwise: str = ""  # a sentence for where there is none, or none that is fast
    elsewhere: Advised | None = None  # the command for the other hardware that it names

    @property
    def next(self) -> list[str] | None:
        return self.commands[0].with_safeserve.argv if self.commands else None

    @property
    def ways_out(self) -> tuple[Suggestion, ...]:
        return (
            *(Suggestion(one.text, one.flags) for one in self.commands),
            *map(Suggestion, filter(None, [self.otherwise])),
        )

    def error(self, lines: Iterable[str], code: int, ways_out: Iterable[Suggestion] = ()) -> SafeserveError:
        """`lines` say what went wrong."""
        command = self.commands[0].with_safeserve.for_a_program if self.commands else None
        return SafeserveError("\n".join([*lines, *self.lines()]), code, (*ways_out, *self.ways_out), command)

    def lines(self) -> Iterator[str]:
        """The last one is the command to type."""
        yield from filter(None, [self.otherwise])
        for one in (*self.commands[1:], *self.commands[:1]):
            is_picked = len(self.commands) > 1 and one is self.commands[0]
            yield f"Recommended: {one.text}:" if is_picked else f"{one.text[0].upper()}{one.text[1:]}:"
            yield f"  {one.with_safeserve}"
