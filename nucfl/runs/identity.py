"""What a model is, in the words that its file, its predictions and its reports all use."""

from typing import Annotated

from pydantic import BaseModel, Field

from nucfl.errors import visible

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]


class Identity(BaseModel, frozen=True, protected_namespaces=()):
    """`nucfl.tasks.identity` works it out. It is empty in a file that an earlier release wrote."""

    outcome: str = ""  # the label's column and, for a risk, its class
    study: Hash | None = None  # as its sites approved it. No earlier release stored it
    model_id: Hash | None = None
    federation_model_id: Hash | None = None  # of the model that a site's own was made from

    @property
    def columns(self) -> dict[str, str]:
        """For each row of predictions. A user's own file may well have an `outcome` or `study`."""
        return {
            "model_outcome": self.outcome,
            "model_study": self.study or "",
            "model_id": self.model_id or "",
        }

    @property
    def metadata(self) -> dict[str, str]:
        return self.model_dump(exclude_defaults=True)

    def __str__(self) -> str:
        parts = [f"Model {self.model_id} predicts {visible(self.outcome)}"]
        parts += [f"study {self.study}"] * bool(self.study)
        source = f"made from the federation's model {self.federation_model_id}"
        return "; ".join(parts + [source] * bool(self.federation_model_id)) + "."
