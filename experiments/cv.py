"""`hitan cv`: cross-validate a method on a cohort."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from experiments.settings.flags import Given, RunSettings, run_with_flags, show_outcome

if TYPE_CHECKING:
    from experiments.report.page import Outcome


@dataclass(frozen=True, kw_only=True)
class CrossValidation(RunSettings):
    """Cross-validates a method on a cohort, and writes predictions, metrics, models and a report.

    If it is stopped, the same command continues where it was.

    Example: hitan cv cohort/manifest.csv --out runs/first
    """

    fold: int | None = None
    """Run only this fold, counted from 0. Jobs with different folds may share one --out."""
    sweep: Annotated[str | None, arg(metavar="NAME=V1,V2,...")] = None
    """Make a run for each value of one setting, such as coarse-weight=0,0.25,1, and set them side by side."""


def run(settings: CrossValidation, given: Given = frozenset()) -> None:
    show_outcome(settings, lambda: _cross_validate(settings, given))


def _cross_validate(settings: CrossValidation, given: Given) -> "Outcome | None":
    if settings.sweep is not None:
        from experiments.studies.sweep import sweep

        return sweep(settings, given, settings.sweep, settings.fold)

    from experiments.cross_validation.planner import Planner
    from experiments.cross_validation.run import cross_validate

    planner = Planner(settings, given)
    return cross_validate(planner.plan_single(), settings.out, planner.runtime, settings.fold)


def main(argv: list[str] | None = None) -> None:
    run_with_flags(CrossValidation, run, argv)


if __name__ == "__main__":
    main()
