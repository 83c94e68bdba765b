"""A command's own options, taken by their exact names from among vLLM's."""

from collections.abc import Collection, Sequence

from safeserve.errors import UsageError


def take_options(
    words: Sequence[str], valued: Collection[str], switches: Collection[str] = ()
) -> tuple[dict[str, str], list[str]]:
    """`--gpu` is ours even though vLLM would take it for `--gpu-memory-utilization`."""
    found, rest = {}, []
    remaining = iter(words)
    for word in remaining:
        option, equals, value = word.partition("=")
        option = option.replace("_", "-")
        if word in switches:
            found[word] = "true"
        elif option in valued:
            found[option] = value if equals else next(remaining, "")
            if not found[option] or found[option].startswith("--"):
                raise UsageError(f"{option} needs a value")
        else:
            rest.append(word)
    return found, rest
