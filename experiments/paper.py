"""`hitan paper`: the paper's tables and figures, on the user's own cohort."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from data_pipeline.errors import InputError
from experiments.settings.flags import Given, RunSettings, run_with_flags, show_outcome
from experiments.wording import flag

if TYPE_CHECKING:
    from experiments.report.page import Outcome

PARTS = ("table1", "table2", "table3", "fig4", "fig5", "fig6", "fig7")
_OF_ONE_METHOD = ("model", "second_level", "use_time", "use_bmode", "encoder", "encoder_weights", "init")


@dataclass(frozen=True, kw_only=True)
class Paper(RunSettings):
    """Makes the tables and figures of the HiTAN paper on your cohort, each cell as an ordinary run.

    Every method has its own defaults, and a flag that you give applies to all of them. The plan and a time estimate
    come first. If it is stopped, the same command continues where it was.

    Example: hitan paper cohort/manifest.csv --out runs/paper --only table1,table2
    """

    only: Annotated[tuple[str, ...], arg(metavar="PART,...")] = PARTS
    """table1 (methods), table2 (ablations), table3 (subsets of types), fig4 (λd), fig5 (D), fig6 (γ), fig7 (frames)."""

    def __post_init__(self) -> None:
        if not self.parts or not set(self.parts) <= set(PARTS):
            raise InputError(f"--only takes some of {','.join(PARTS)}, not {','.join(self.only)}.")

    @property
    def parts(self) -> list[str]:
        return ",".join(self.only).lower().replace(",", " ").split()


def run(settings: Paper, given: Given = frozenset()) -> None:
    if own := [flag(name) for name in _OF_ONE_METHOD if name in given]:
        raise InputError(f"`paper` runs the paper's own methods, so it takes no {own[0]}. Use `hitan cv` for that.")
    show_outcome(settings, lambda: _make(settings, given))


def _make(settings: Paper, given: Given) -> "Outcome | None":
    from experiments.cross_validation.planner import Planner
    from experiments.report.paper_report import made_before, publish_paper
    from experiments.studies.paper_parts import cells_of
    from experiments.studies.study import Study
    from experiments.writer import on_writer

    study = Study(Planner(settings, given), "paper", {})
    wanted = {*settings.parts, *on_writer(lambda: made_before(settings.out, PARTS))}
    parts = {part: cells_of(part, study) for part in PARTS if part in wanted}
    study.run()
    return publish_paper(study, parts) if study.runtime.is_writer else None


def main(argv: list[str] | None = None) -> None:
    run_with_flags(Paper, run, argv)


if __name__ == "__main__":
    main()
