"""Which weights a frozen encoder has, as models record it and reports credit it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from hitan_jax.settings import Architecture


@dataclass(frozen=True)
class Provenance:
    """Only `sha256` is known of weights that are not the publisher's."""

    sha256: str
    repository: str | None = None
    revision: str | None = None
    licence: str | None = None


PUBLISHED = {
    "dinov2-small": Provenance(
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "Apache-2.0",
    ),
    "resnet18": Provenance(
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "Apache-2.0",
    ),
}


def provenance(architecture: Architecture) -> Provenance:
    published = PUBLISHED[architecture.encoder]
    return (
        published if architecture.encoder_sha256 in ("", published.sha256) else Provenance(architecture.encoder_sha256)
    )


def provenance_record(architecture: Architecture) -> dict[str, Any]:
    return {} if architecture.encoder == "none" else {"encoder_weights": asdict(provenance(architecture))}


def credit(model: Mapping[str, Any]) -> list[str]:
    """What a report says of the encoder in a model's record, if it has one."""
    if (weights := model.get("encoder_weights")) is None:
        return []
    origin = "the user's own weights, whose licence is not known here"
    if weights["repository"]:
        origin = f"{weights['repository']} at revision {weights['revision']}, under the {weights['licence']} licence"
    return [f"The frozen encoder {model['architecture']['encoder']} is {origin} (SHA-256 {weights['sha256']})."]
