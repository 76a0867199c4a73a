"""Count the starts that led to a maximum."""

from __future__ import annotations

from dataclasses import dataclass, field

from bayesgda.mle.plans import Run, Starts, is_same


@dataclass
class Tally:
    """One model's first runs, and each step by which a run was carried on."""

    starts: list[Run] = field(default_factory=list)
    steps: list[tuple[Run, Run]] = field(default_factory=list)

    def count(self, best: Run) -> Starts:
        """Count the starts that stopped at `best`, or where a run that went on to it had been."""
        on_the_way = [best]
        for before, after in reversed(self.steps):
            if any(after is run for run in on_the_way) or is_same(after, best):
                on_the_way.append(before)
        n_reached = sum(any(is_same(start, run) for run in on_the_way) for start in self.starts)
        return Starts(len(self.starts), n_reached)
