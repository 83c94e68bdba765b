"""The help text."""

import textwrap

_USAGE = """\
safeserve is `vllm serve` that recovers from running out of memory, and saves what worked.

usage:
  safeserve [serve] MODEL [vLLM flags] [--safe-* options]    serve, recover, save what worked
  safeserve plan MODEL [vLLM flags] [--gpu NAME] [--vram SIZE] [--vllm-version X] [--json]
  safeserve plan MODEL [vLLM flags] --measure                boot with dummy weights, for the real budget
  safeserve plan MODEL [flags] + MODEL [flags] ...           split the cards between servers
  safeserve tune MODEL [vLLM flags] [--output FILE.yaml]     search, load-test, pin, exit
  safeserve diagnose LOG|- [--json]                          explain any vLLM log
  safeserve profile list|show|check|export|remove

Every flag of `vllm serve` works; `safeserve --help=all` asks vLLM to list them.
Each option below is also a variable: --safe-min-len is SAFESERVE_MIN_LEN.
"""


def wants_help(words: list[str]) -> bool:
    return "--help" in words or "-h" in words


def help_text() -> str:
    from safeserve.settings import describe_options

    lines = [_USAGE]
    for spelling, default, meaning in describe_options():
        text = f"{meaning} (default: {default})" if default else meaning
        lines.append(textwrap.fill(text, 110, initial_indent=f"  {spelling:<32}", subsequent_indent=" " * 34))
    return "\n".join(lines)
