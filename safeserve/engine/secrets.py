"""Finding the secrets in a command and its environment, and keeping them out of text.

A flag's value is parsed: JSON, the JSON inside its strings, and then URLs and connection strings. Only text that has
no structure, such as a log, is searched by pattern.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

from safeserve.engine import shell
from safeserve.engine.command import Command, Entry, read_structure, split_entries

MASK = "***"
API_KEY_VARIABLE = "VLLM_API_KEY"
# The variable through which vLLM takes the same secret.
VARIABLES = {"api-key": API_KEY_VARIABLE, "hf-token": "HF_TOKEN"}

# A name that ends in one of these always holds a credential.
_CERTAIN = r"password|passwd|pass|pwd|passphrase|secret|credential|authorization|auth|cookie|signature|sig"
# These are also everyday words of models and caches, so the word before them decides.
_AMBIGUOUS = r"key|token"
_OF_A_CREDENTIAL = r"""api|access|secret|private|account|auth|oauth|bearer|session|refresh|security|sas|shared|hf|hub
    |license|encryption|signing|subscription|master|admin"""
_OF_SOMETHING_ELSE = r"""eos|bos|eot|pad|unk|sep|cls|mask|start|end|stop|first|last|next|per|from|special|think|image
    |video|audio|vision|placeholder|adapter|cache|hash|lookup|routing|partition|sort|public|prefix"""
_ENDINGS = rf"(?:{_CERTAIN}|{_AMBIGUOUS})"
_SECRET_FLAGS = (*VARIABLES, "watermark-config")
# In these flags a "token" or a "key" is part of the model, as in `classifier_from_token`.
_MODEL_FLAGS = re.compile(
    r"hf-overrides|override-generation-config|.*-kwargs"
    r"|(pooler|reasoning|speculative|compilation|attention|quantization|structured-outputs|diffusion)-config"
)
# Text for the model to read, which may well speak of passwords.
_PROSE_FLAGS = ("chat-template", "served-model-name")
# What stands where a secret could, and is none: a switch, a mask, or a reference to a variable.
_NO_SECRET = re.compile(r"|true|false|none|null|\*\*\*|\$\{\w+(:\?)?\}", re.IGNORECASE)
# Masking every "1" or "key" would ruin the text and protect nothing that could not be guessed.
_SHORTEST_MASKED = 4
_SHORTEST_UNUSUAL_WORD = 8

# A password may hold "/" and "@". `host:8080/a@b` holds none, and after ssh:// or abfs:// a bare user is only a name.
_URL_PASSWORD = re.compile(r"://([^/\s:@\"'\[]{0,256}:(?!\d{1,5}[/?,])[^\s\"']{1,512})@")
_URL_TOKEN = re.compile(r"://(?<!ssh://)(?<!abfs://)(?<!abfss://)(?<!wasbs://)([^/\s:@\"']{1,512})@")
_SELF_EVIDENT = re.compile(r"(hf_[A-Za-z0-9]{30,64})\b|Bearer ([\w.~+/=-]{16,4096})|(-----BEGIN [A-Z ]*PRIVATE KEY)")
# The end of a name and its value, in `name=value`, `"name": "value"` or `'name': ['value']`.
_PAIR = re.compile(
    rf"""(?P<ending>{_ENDINGS}s?)(?:\\{{0,8}}["']\s*:|\s?=|:(?=\ ?(?:Bearer|Basic)\ ))\s*\[?
        (?:\\{{0,8}}"([^"\n]{{1,4096}}?)\\{{0,8}}" | '([^'\n]{{1,4096}})'
        | (?:Bearer\ |Basic\ )?([^\s;&,"'(){{}}\[\]\\]{{1,4096}}))""",
    re.IGNORECASE | re.VERBOSE,
)
_HEADER = re.compile(r"([\w-]{1,80}): ?(\S+)")


def _ends_with(pattern: str, name: str) -> bool:
    return re.search(rf"(?:^|_)(?:{pattern})(?:_?\d+)?$", name, re.VERBOSE) is not None


def _is_secret_name(name: str, *, describes_model: bool = False) -> bool:
    """`describes_model` is for settings in which a key or a token is the model's unless it is plainly a credential."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name[-80:]).lower()
    if _ends_with(rf"(?:{_OF_A_CREDENTIAL})_?(?:{_AMBIGUOUS})s?|\w*password", name):
        return True
    if _ends_with(rf"(?:{_CERTAIN})s?", name):
        return not (describes_model and _ends_with("pass|sig|signature", name))  # A compiler has these too.
    ambiguous = _ends_with(_AMBIGUOUS, name)
    return ambiguous and not describes_model and not _ends_with(rf"(?:{_OF_SOMETHING_ELSE})_(?:{_AMBIGUOUS})", name)


def _secret_spans(text: str, describes_model: bool = False) -> Iterator[tuple[int, int]]:
    for pattern in (_URL_PASSWORD, _URL_TOKEN, _SELF_EVIDENT):
        yield from (match.span(match.lastindex or 0) for match in pattern.finditer(text))
    for match in _PAIR.finditer(text):
        before = text[max(0, match.start() - 60) : match.start()]
        name, value = re.split(r"[^\w.-]", before)[-1] + match["ending"], match.lastindex or 0
        if _is_secret_name(name, describes_model=describes_model) and not _NO_SECRET.fullmatch(match[value]):
            yield match.span(value)


def _in_text(text: str, describes_model: bool = False) -> list[str]:
    return [text[start:end] for start, end in _secret_spans(text, describes_model) if text[start:end] != MASK]


def _in_value(name: str, value: object, describes_model: bool) -> Iterator[str]:
    pending = [(value, _is_secret_name(name, describes_model=describes_model))]
    while pending:
        item, is_secret = pending.pop()
        if isinstance(item, str) and (inner := read_structure(item)) is not None:
            item = inner
        if isinstance(item, dict):
            for key, inner in item.items():
                pending.append((inner, is_secret or _is_secret_name(str(key), describes_model=describes_model)))
        elif isinstance(item, list | tuple):
            pending += [(inner, is_secret) for inner in item]
        elif is_secret and not _NO_SECRET.fullmatch(str(item)):
            yield str(item)
        elif isinstance(item, str):
            yield from _in_text(item, describes_model)
            if (header := _HEADER.fullmatch(item)) and "-" in header[1] and _is_secret_name(header[1]):
                yield header[2]


def secrets_in(entry: Entry) -> list[str]:
    if entry.name in _SECRET_FLAGS:
        return list(entry.values)
    if entry.name in _PROSE_FLAGS:
        return []
    describes_model = _MODEL_FLAGS.fullmatch(entry.name) is not None
    names = entry.dotted.removesuffix("+").split(".")[1:] or ["" if entry.known else entry.name]
    values = entry.values if entry.flag else entry.words
    return [secret for name in names for value in values for secret in _in_value(name, value, describes_model)]


def has_api_key(command: Command, environ: Mapping[str, str]) -> bool:
    return any(command.values("api-key")) or bool(environ.get(API_KEY_VARIABLE))


def without_credentials(url: str) -> str:
    if "://" not in url:
        return url
    bare = _URL_TOKEN.sub("://", _URL_PASSWORD.sub("://", url))
    return bare.partition("?")[0] if _in_text(bare) else bare


def _spellings(secret: str) -> Iterator[str]:
    """As a log may show it: escaped, decoded, without its user name, or cut at a space or a line end."""
    yield from (secret, unquote(secret), secret.partition(":")[2], json.dumps(secret)[1:-1], repr(secret)[1:-1])
    yield from (word for word in secret.split() if len(word) >= _SHORTEST_UNUSUAL_WORD)


class Scrubber:
    """Masks the secrets that it was told of, and anything shaped like one that is not known to be `harmless`."""

    def __init__(self, secrets: Iterable[str] = (), harmless: Iterable[str] = ()) -> None:
        spellings = {text for secret in secrets for text in _spellings(secret) if len(text) >= _SHORTEST_MASKED}
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._harmless = frozenset(harmless)

    @classmethod
    def of(cls, command: Command, environ: Mapping[str, str], wrapper: Sequence[str] = ()) -> "Scrubber":
        """`wrapper` holds the words of --safe-vllm."""
        secrets, harmless = list[str](), list[str]()
        for entry in command.entries:
            secrets += (found := secrets_in(entry))
            for word in () if found else entry.words:
                harmless += _in_text(word) + _in_text(shell.quote(word))
        secrets += [secret for entry in split_entries(wrapper, command.release) for secret in secrets_in(entry)]
        for name, value in environ.items():
            secrets += _in_value("" if name == "PWD" else name, value, describes_model=False)
        return cls(secrets, harmless)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            # Masking a plain word such as "test" everywhere would garble the text, and give the word away.
            is_plain_word = secret.isalpha() and secret.islower() and len(secret) < _SHORTEST_UNUSUAL_WORD
            for quote in "'\"" if is_plain_word else [""]:
                text = text.replace(quote + secret + quote, quote + MASK + quote)
        pieces, done = [], 0
        for start, end in sorted(_secret_spans(text)):
            if end > done and text[start:end] not in self._harmless:
                pieces += [text[done:start], MASK] if start >= done else []
                done = end
        return "".join([*pieces, text[done:]])
