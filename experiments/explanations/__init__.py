"""Why a case was called as it was (Fig. 7 of the paper): the frames that the model selected, as plain data.

>>> for case in explained_cases(Path("runs/first")):
...     case.name, case.label, case.predicted, case.pictures(), case.at[case.shown]

Pictures are made from the clips that the network saw and from nothing else, so a scanner's banner is never in them.
"""

from experiments.explanations.storage import explained_cases

__all__ = ["explained_cases"]
