"""Finding the secrets in a command and its environment, and keeping them out of text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

from safeserve.engine.command import Command, Entry

MASK = "***"
API_KEY_VARIABLE = "VLLM_API_KEY"
# The variable through which vLLM takes the same secret.
VARIABLES = {"api-key": API_KEY_VARIABLE, "hf-token": "HF_TOKEN"}

_WORDS = r"(?:api[-_]?key|access[-_]?key|secret|secret[-_]?key|password|passwd|credentials?|authorization|token)"
_SECRET_NAME = re.compile(rf"(?:^|[-_]){_WORDS}$", re.IGNORECASE)
# `eos_token` and its like name a piece of vocabulary.
_VOCABULARY = r"(?<!eos_)(?<!bos_)(?<!pad_)(?<!end_)(?<!start_)(?<!per_)(?<!per-)(?<!adapter-)"
_IN_TEXT = [
    re.compile(r"://([^/\s@\"']{1,512})@"),
    re.compile(rf"[?&][\w-]{{0,40}}(?:{_WORDS}|sig|signature|key)=([^&\s\"']{{1,4096}})", re.IGNORECASE),
    re.compile(rf"{_VOCABULARY}{_WORDS}[\"']: ?\[?[\"']([^\"']{{1,4096}})[\"']", re.IGNORECASE),
    re.compile(r"(?:api_key|hf_token)=\[?[\"']([^\"']{1,4096})[\"']"),
    re.compile(r"\b(hf_[A-Za-z0-9]{30,64})\b"),
]
# One of these is in any line that the patterns match; testing for them first keeps scrubbing cheap.
_HINTS = ("://", "key", "Key", "KEY", "ecret", "passw", "token'", 'token"', "token=", "hf_", "sig", "Sig", "ation")


def secrets_in(entry: Entry) -> list[str]:
    key = entry.dotted.rpartition(".")[2] or ("" if entry.known else entry.name)
    if entry.name in (*VARIABLES, "watermark-config") or (_SECRET_NAME.search(key) and "os_token" not in key):
        return list(entry.values)
    return [found for text in entry.values or entry.words for found in _embedded(text)]


def _embedded(text: str) -> Iterator[str]:
    for pattern in _IN_TEXT:
        yield from pattern.findall(text)


def has_api_key(command: Command, environ: Mapping[str, str]) -> bool:
    return any(command.values("api-key")) or bool(environ.get(API_KEY_VARIABLE))


def without_credentials(url: str) -> str:
    return re.sub(r"://[^/\s@]*@", "://", url).partition("?")[0] if "://" in url else url


class Scrubber:
    """Masks the secrets that it was told of, and anything shaped like one."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        pieces = {piece for secret in secrets for piece in (secret, unquote(secret), secret.partition(":")[2])}
        # Masking every "1" or "key" would ruin the text and protect nothing that could not be guessed.
        self._secrets = sorted((piece for piece in pieces if len(piece) >= 4), key=len, reverse=True)

    @classmethod
    def of(cls, command: Command, environ: Mapping[str, str]) -> "Scrubber":
        found = [secret for entry in command.entries for secret in secrets_in(entry)]
        for name, value in environ.items():
            found += [value] if _SECRET_NAME.search(name) and value.lower() != "true" else _embedded(value)
        return cls(found)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            # Masking a plain word such as "test" everywhere would garble the text, and give the word away.
            for quote in "'\"" if secret.isalpha() and secret.islower() and len(secret) < 8 else [""]:
                text = text.replace(quote + secret + quote, quote + MASK + quote)
        if any(hint in text for hint in _HINTS):
            for pattern in _IN_TEXT:
                text = pattern.sub(_mask_group, text)
        return text


def _mask_group(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start(1)] + MASK + match.string[match.end(1) : match.end()]
