"""Starts the reward functions and reward servers' clients that a graph names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..rewards import FunctionReward, HttpReward, JudgeReward, RewardScorer
from .setup import ExperimentSetup


@contextmanager
def started_scorers(setup: ExperimentSetup, interactive: bool = False) -> Iterator[dict[str, RewardScorer]]:
    """By node, loaded and checked against the data's columns. An `interactive` function may stop at a breakpoint."""
    columns = setup.train.column_names
    started: dict[str, RewardScorer] = {}
    with ExitStack() as stack:
        for name, config in setup.resolved.graph.reward_functions.items():
            scorer: RewardScorer
            if config.judge:
                scorer = JudgeReward(config.judge, columns, name=name, **config.options)
            elif config.function is None:
                scorer = HttpReward(str(config.url), name=name, **config.options)
            else:
                steps = setup.last_step() or 0
                scorer = FunctionReward(
                    config.function,
                    columns,
                    name=name,
                    max_steps=steps,
                    interactive=interactive,
                    **config.options,
                )
            stack.callback(scorer.close)
            scorer.start()
            started[name] = scorer
        yield started
