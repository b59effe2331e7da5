"""Choose one grid a layer for the least predicted KL within a size: a knapsack problem."""

from collections.abc import Mapping, Sequence

import numpy as np


def allocate(
    sizes: Mapping[str, Sequence[int]],
    costs: Mapping[str, Sequence[float]],
    room: int,
    slack: int,
    steps: int = 2**17,
) -> dict[str, int]:
    """Each layer's best option, with sizes that add up to at most `room`.

    Where some choice leaves less than `slack` unused, the result does too. Sizes are counted in
    so many `steps`, rounding up.
    """
    spare = room - sum(min(options) for options in sizes.values())
    step = max(spare / steps, 1)
    limit = int(spare / step)
    best = np.full(limit + 1, np.inf)  # The least cost at each exact extra size.
    best[0] = 0
    extras, picks = {}, {}
    for path, options in sizes.items():
        extras[path] = np.ceil((np.array(options) - min(options)) / step).astype(int)
        table = np.full((len(options), limit + 1), np.inf)
        for row, extra, cost in zip(table, extras[path], costs[path], strict=True):
            row[extra:] = best[: max(limit + 1 - extra, 0)] + cost
        best, picks[path] = table.min(0), table.argmin(0).astype(np.uint8)

    floor = min(max(limit - int(slack / step) + len(sizes), 0), limit)
    floor = floor if np.isfinite(best[floor:]).any() else 0
    used, chosen = floor + int(best[floor:].argmin()), {}
    for path in reversed(list(sizes)):
        chosen[path] = int(picks[path][used])
        used -= extras[path][chosen[path]]
    return chosen
