"""The ticks of an axis that is drawn without Matplotlib, which is slow even to import."""

import math


def round_ticks(low: float, high: float, most_steps: int, least_step: float = 0) -> list[float]:
    """The multiples of 1, 2 or 5 times a power of ten between `low` and `high`."""
    wanted = (high - low) / most_steps
    power = 10.0 ** math.floor(math.log10(wanted))
    step = max(next((power * factor for factor in (1, 2, 5) if power * factor >= wanted), 10 * power), least_step)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
