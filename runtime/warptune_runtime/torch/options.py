"""The options that `optimize` and the `torch.compile` backend share."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warptune_schemas.fields import Margin, Size
from warptune_schemas.job import Seconds, Trials
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.workload import describe_error


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    trials: Trials | None = None
    seconds: Seconds | None = None
    max_rows: Size | None = None
    max_batch: Size | None = None
    max_growth: Margin | None = None
    batch_invariant: bool = False
    min_speedup: Annotated[float, Field(allow_inf_nan=True)] = 1.0
    allow_tf32: bool | None = None
    strict: bool = False
    quiet: bool = False
    wait: bool = True

    @classmethod
    def parse(cls, **given: object) -> Self:
        """Raises our own error for a bad option, rather than Pydantic's."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InvalidRequestError(*describe_error(error.errors()[0])) from None
