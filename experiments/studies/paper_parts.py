"""The runs behind each of the paper's tables and figures."""

from typing import Any

from experiments.registry import METHODS
from experiments.settings.flat import flat
from experiments.studies import published
from experiments.studies.study import Cell, Study
from experiments.wording import flag


def cells_of(part: str, study: Study) -> dict[Any, Cell]:
    """By method, by types, or by the value of the setting that varies."""
    usual = study.planner.plan({})
    own = flat(usual.experiment) | flat(usual.source.preprocessing)  # an .npz has its own γ

    def hitan(name: str, value: float) -> Cell:
        """With its usual value it is the run of Table I."""
        if value == own[name]:
            return study.cell("hitan", {})
        return study.cell(f"hitan_{flag(name)[2:]}={value}", {name: value})

    match part:
        case "table1" | "table2":
            methods = published.TABLE_1 if part == "table1" else published.TABLE_2
            return {method: study.cell(method, _settings_of(method)) for method in methods}
        case "table3":
            return {
                types: study.cell(f"hitan_types-{number}", {"coarse_weight": weight}, types)
                for number, (types, weight, _) in enumerate(published.TABLE_3, start=1)
            }
        case "fig4":
            return {value: hitan("coarse_weight", value) for value in published.COARSE_WEIGHTS}
        case "fig5":
            return {d: hitan("selected_frames", d) for d in published.SELECTED_FRAMES if d <= own["frames"]}
        case "fig6":
            return {value: hitan("gamma", value) for value in published.GAMMAS}
    return {"hitan": study.cell("hitan", {})}


def _settings_of(method: str) -> dict[str, Any]:
    """--pretrain-epochs is for the methods that have a backbone."""
    return {"model": method} | ({"pretrain_epochs": 0} if "pretrain_epochs" in METHODS[method].refuses else {})
