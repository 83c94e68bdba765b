"""`scripts/bench emulated`: safeserve and its rivals on commands that fail by themselves on the unmodified vLLM."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.rigs import official

from . import fixtures, players, recordings, scoring
from .for_checking import FOR_CHECKING
from .kept_apart import KEPT_APART
from .situation import Series, write_models
from .situations import FOR_TUNING

SETS = {"tuning": FOR_TUNING, "checking": FOR_CHECKING, "kept-apart": KEPT_APART}
PLAYERS = {
    "expert": players.expert,
    "safeserve": players.safeserve,
    "fixed responses": players.fixed_responses,
    "`--max-model-len auto`": players.auto_length,
}


def flaws(situation):
    """A situation judges nobody unless its command fails, its answer works, and nothing smaller does."""
    typed, answered = (step.recording for step in players.expert(situation).steps)
    if typed.held:
        yield "the typed command works"
    if not answered.held:
        yield "the expert's answer fails"
    too_little = situation.too_little
    if too_little is not None and players.after_the_typed_launch(situation, too_little).steps[-1].recording.held:
        yield f"{too_little or 'starting again'} is enough"


def play(situation):
    found = [f"{situation.name}: {flaw}" for flaw in flaws(situation)]
    game = {} if found else {name: player(situation) for name, player in PLAYERS.items()}
    print(f"played {situation.name}", file=sys.stderr, flush=True)
    return game, found


def print_launches(series):
    for number, step in enumerate(series.steps, 1):
        alone, recording = Series(series.situation, [step]), step.recording
        outcome = "held" if recording.held else players.diagnose(recording).summary()
        print(f"launch {number} ({' '.join(scoring.changed_settings(alone)) or 'as typed'}): {outcome}")
        if recording.replies:
            print(f"  {scoring.served(alone)}")


def explain(situation):
    for name, player in PLAYERS.items():
        print(f"\n## {name}")
        print_launches(player(situation, print) if player is players.safeserve else player(situation))


def main():
    everything = {situation.name: situation for situations in SETS.values() for situation in situations}
    parser = argparse.ArgumentParser("scripts/bench emulated", description=__doc__)
    parser.add_argument("--only", action="append", choices=SETS, help="play only this set; it may be repeated")
    parser.add_argument("--explain", choices=everything, metavar="NAME", help="print the launches in one situation")
    parser.add_argument("--trial", metavar="=FLAGS", help="with --explain: only try this change after the typed launch")
    parser.add_argument("--write-logs", action="store_true", help="only renew the logs that the quick tests read")
    arguments = parser.parse_args()
    official.require_offline()
    write_models(everything.values())
    if arguments.write_logs:
        return fixtures.write_logs(FOR_TUNING)
    if arguments.explain and arguments.trial is not None:
        return print_launches(players.after_the_typed_launch(everything[arguments.explain], arguments.trial))
    if arguments.explain:
        return explain(everything[arguments.explain])
    sets = {name: SETS[name] for name in arguments.only or SETS}
    chosen = [situation for situations in sets.values() for situation in situations]
    with ThreadPoolExecutor(recordings.LAUNCHES_AT_ONCE) as pool:
        results = dict(zip(chosen, pool.map(play, chosen), strict=True))
    if found := [flaw for _, some in results.values() for flaw in some]:
        sys.exit("\n".join(["These situations need new trials:", *found]))
    for name, situations in sets.items():
        print(f"## {name}\n\n{scoring.table([results[situation][0] for situation in situations])}\n")
    return None


if __name__ == "__main__":
    main()
