"""What the models of all saved files are built from."""

from datetime import datetime, timezone
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError


def moment(text: str) -> datetime:
    parsed = datetime.fromisoformat(text.replace("Z", "+00:00"))
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)


def _checked_time(text: str) -> str:
    moment(text)
    return text


Time = Annotated[str, AfterValidator(_checked_time)]
Count = Annotated[int, Field(gt=-(2**63), lt=2**63)]


class StoredModel(BaseModel):
    # Keys that a later release adds within the same format are ignored.
    model_config = ConfigDict(
        frozen=True, defer_build=True, populate_by_name=True, protected_namespaces=(), allow_inf_nan=False
    )


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].lower()}"
