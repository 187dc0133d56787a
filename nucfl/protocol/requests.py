"""The requests that every run makes. Their sites' halves are in client/site.py.

Any other request is a `Query`, which brings its own half.
"""

from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt

from nucfl.config.data import Share
from nucfl.config.sections import Config
from nucfl.config.settings import Settings
from nucfl.core import Answer, Arrays, Detail, Disclosure, Request, Shapes, Split, are_counts
from nucfl.data.schema.features import FLOAT32_MAX, Moments
from nucfl.data.schema.floors import coarsen
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.schema.schema import Schema
from nucfl.protocol.records import EFFECTIVE_STEPS, EXAMPLES, KEEPS_STATE
from nucfl.runtime.files import parse_json

BETA, LOSS = "beta", "loss"
SUBGROUPS, OWN_MODEL = "subgroups", "own_model"
IDENTITY = "identity"


class Describe(Request):
    """The first request of a run. The answer is a `Description`."""

    name = "description"
    wording = (
        "its row count and policy, the names of its columns, the classes and categories that "
        "enough people hold, which columns are empty, whether its rows come in groups, the shape "
        "and pixel range of its rows, and a hash of its data"
    )
    share = "none"
    details: ClassVar = {SUBGROUPS: Detail("the names of its subgroups", "statistics")}

    @classmethod
    def disclose(cls, config: Config) -> Disclosure:
        has_subgroups = bool(config.evaluation.subgroups)
        return (
            super().disclose(config).keep_details(lambda key, _: key != SUBGROUPS or has_subgroups)
        )


class Description(Settings):
    data_schema: Schema  # its moments say nothing of the rows, since those are a sum of their own
    examples: int = Field(ge=1, le=10**12)
    share: Share
    digest: str = Field(max_length=64)  # of its rows and the experiment, to notice a change
    # These travel as details.
    identity: str = Field(default="", pattern="^([0-9a-f]{64})?$", exclude=True)  # a public key
    subgroups: dict[str, Annotated[list[str], Field(max_length=100)]] = Field(
        default_factory=dict, exclude=True
    )

    @classmethod
    def read(cls, answer: Answer) -> Self:
        """ValueError if the answer is malformed."""
        fields = {IDENTITY: answer.details.get(IDENTITY, "")}
        fields[SUBGROUPS] = parse_json(str(answer.details.get(SUBGROUPS, "{}")))
        described = cls.model_validate_json(answer.text)
        return cls.model_validate({**dict(described), **fields})


class Scaling(Request):
    """Sums over the training rows, from which the server works out how to scale each input."""

    wording = "the sums that scale each input"
    split: ClassVar[Split] = "train"
    share = "none"
    is_exact: ClassVar[bool] = True  # if not, the inputs have public bounds to fall back on

    def scale(self, schema: Schema, total: Arrays) -> Schema:
        raise NotImplementedError


class InputMoments(Scaling):
    """Each input's `Moments`, as a row of count, withheld, mean and centred squares."""

    name = "input-moments"

    inputs: NonNegativeInt

    @staticmethod
    def encode(rows: int, moments: list[Moments]) -> Arrays:
        table = [[own.count, own.withheld, own.mean, own.squares] for own in moments]
        return {"rows": np.array(float(rows)), "moments": np.array(table, np.float64)}

    @staticmethod
    def decode(sums: Arrays) -> list[Moments]:
        return [
            Moments(count=count, withheld=withheld, mean=mean, squares=squares)
            for count, withheld, mean, squares in sums["moments"].tolist()
        ]

    def shapes(self, classes: int) -> Shapes:
        return {"rows": (), "moments": (self.inputs, 4)}

    def is_possible(self, answer: Arrays) -> bool:
        # An image has a value for each pixel, so these counts may be far above its rows.
        counts, (means, squares) = answer["moments"][:, :2], answer["moments"].T[2:]
        are_whole = ((counts >= 0) & (counts <= 2**53) & (counts % 1 == 0)).all()
        in_range = (abs(means) <= FLOAT32_MAX).all() and (squares >= 0).all()
        return are_counts(answer["rows"]) and bool(are_whole and in_range)

    def add(self, total: Arrays, answer: Arrays) -> Arrays:
        """Centred moments merge without losing digits (Chan, Golub and LeVeque 1983)."""
        if not total:
            return answer
        first, second = total["moments"].T, answer["moments"].T
        count, step = first[0] + second[0], second[2] - first[2]
        share = second[0] / np.maximum(count, 1)
        squares = first[3] + second[3] + first[0] * share * step**2
        moments = [count, first[1] + second[1], first[2] + share * step, squares]
        return {"rows": total["rows"] + answer["rows"], "moments": np.column_stack(moments)}

    def scale(self, schema: Schema, total: Arrays) -> Schema:
        summed = {"rows": int(total["rows"]), "moments": self.decode(total)}
        schema = schema.model_copy(update=summed)
        # Merging marks a column as empty if it has too few values at every site.
        return merge_schemas({"all": coarsen(schema) if schema.min_rows > 1 else schema})


class LocalTraining(Request):
    """One round of local training. The answer is the model's arrays, as Flower's clients send.

    Its parameters are the records that a strategy puts into the message.
    """

    name = "update"
    wording = "a model update"
    is_update = True
    split: ClassVar[Split] = "train"
    share = "none"
    details: ClassVar = {
        EXAMPLES: Detail("its row count", is_public=True),
        EFFECTIVE_STEPS: Detail("its number of steps", is_public=True),
        KEEPS_STATE: Detail("whether it keeps state", is_public=True),
        BETA: Detail("its beta"),
        LOSS: Detail("the training loss", "statistics"),
    }


class Delivery(Request):
    """The finished model, which the site corrects for its own rows and keeps."""

    name = "delivery"
    wording = "word that it has the finished model"
    share = "none"
    details: ClassVar = {OWN_MODEL: Detail("its own model")}  # only a simulated site sends it

    # A site takes these from its plan, which its gate has checked, or has no use for them.
    NOT_SENT: ClassVar = {
        "model",
        "given",
        "data_schema",
        "reading",
        "scope",
        "held_out",
        "held_out_low",
        "input_reference",
        "reference",
    }

    card: dict[str, Any]
