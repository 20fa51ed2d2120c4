"""A report: one HTML file that opens offline, loads nothing and runs nothing."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from data_pipeline.console import say
from experiments.report.tables import Table
from experiments.storage.records import Record, write_text
from experiments.wording import RESEARCH_ONLY

if TYPE_CHECKING:  # it imports JAX, which `perfusion` must not need
    from experiments.statistics.diagnostics import ResultWarning

REPORT = "report.html"


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    svg: bytes
    wide: bool = False

    @property
    def uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


@dataclass(frozen=True)
class Bar:
    name: str
    probability: float
    is_truth: bool


@dataclass(frozen=True)
class Card:
    name: str
    verdict: str
    is_mistake: bool
    notes: Sequence[str]
    levels: Sequence[tuple[str, Sequence[Bar]]]
    drawing: Record


@dataclass(frozen=True)
class Deck:
    cards: Sequence[Card]
    folded_as: str | None = None
    """The line behind which a page hides the cards until they are asked for."""


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    decks: Sequence[Deck] = ()


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    remarks: Sequence[str]


@dataclass(frozen=True)
class Outcome:
    """What a command has to show for its work."""

    metrics: Record | None
    text: str
    report: Path | None

    def show(self) -> None:
        print(self.text)
        if self.report is not None:
            say(f"Report: {self.report}")


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    warnings: Sequence["str | ResultWarning"]
    sections: Sequence[Section]
    tiles: Sequence[Tile] = ()
    save_links: bool = True
    """A link that saves a picture holds a second copy of it."""

    def write(self, folder: Path) -> Path:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        html = templates.get_template("page.html").render(page=self, notice=RESEARCH_ONLY)
        write_text(folder / REPORT, html, private=True)  # most reports show patients' images
        return folder / REPORT


def settings_section(config: Record, paragraphs: Sequence[str] = ()) -> Section:
    """Every page's last section."""
    table = Table("settings", "The settings, and the software used", ["Setting", "Value"], [*_leaves(config)], 2, True)
    return Section("How this was made", paragraphs, [table])


def _leaves(record: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key} / ")
        elif value is not None:
            yield prefix + key, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
