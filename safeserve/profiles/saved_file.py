"""What safeserve remembers between starts, besides profiles: one way to save it, load it, and let it expire.

None of it is needed for a start. So a file that is damaged, edited or from a newer safeserve costs one warning, and a
store that cannot be written costs one too.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import Field, ValidationError

from safeserve.errors import UsageError
from safeserve.files import read_json, reason, require_plain_file, write_atomically
from safeserve.profiles.store import Store, prune
from safeserve.profiles.stored_types import StoredModel, first_problem


class Saved(StoredModel):
    """The contents of one kind of file. Its fields are a stored format, so they are only ever added to."""

    FOLDER: ClassVar[str]
    KEPT_SECONDS: ClassVar[float]

    format: Literal[1] = Field(default=1, alias="schema")
    saved_at: float = Field(default_factory=time.time)
    sha256: str | None = None

    def digest_of(self, document: dict[str, Any]) -> str | None:
        """Of the parts in which an edit or a flipped bit could pass for a value. `document` is this, as JSON."""
        return None

    def check(self) -> None:
        """Raises ValueError or UsageError if it is well-formed, but cannot be used."""

    @property
    def age_seconds(self) -> float:
        return time.time() - self.saved_at


Contents = TypeVar("Contents", bound=Saved)


class SavedFile(Generic[Contents]):
    def __init__(self, store: Store, kind: type[Contents], name: str) -> None:
        self._store, self._kind, self.path = store, kind, store.folder / kind.FOLDER / f"{name}.json"

    def _read(self) -> Contents:
        require_plain_file(self.path)
        saved = self._kind.model_validate(document := read_json(self.path))
        if saved.sha256 not in (None, saved.digest_of(document)):
            raise ValueError("it has changed since it was written")
        saved.check()
        return saved

    def load(self) -> Contents | None:
        try:
            saved = self._read()
        except (OSError, ValueError, UsageError) as error:
            if os.path.lexists(self.path):
                why = first_problem(error) if isinstance(error, ValidationError) else reason(error)
                self._store.ignore(self.path, f"cannot read {self.path}: {why}")
            return None
        return saved if 0 <= saved.age_seconds < saved.KEPT_SECONDS else None

    def save(self, contents: Contents) -> None:
        document = contents.model_dump(mode="json", by_alias=True)
        with self._store.writing(contents.FOLDER):
            write_atomically(self.path, json.dumps(document | {"sha256": contents.digest_of(document)}))
            self.prune_others()

    def prune_others(self) -> None:
        prune(self.path.parent, "*", self._kind.KEPT_SECONDS)

    def clear(self) -> None:
        with suppress(OSError):
            self.path.unlink()
