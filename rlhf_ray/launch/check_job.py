"""`rlhf-ray check`: all that can go wrong before a worker starts, and a look at what the model will see."""

import numpy as np
from rich.console import Console

from planner.geometry.shards import parameter_count

from ..data import render_example
from ..errors import JobError, RunError
from ..experiment.scorers import started_scorers
from ..jobfile import Job
from ..rewards import RewardSample

TRIAL_ROWS = 4
TRIAL_RESPONSE = "The answer is 42."


def check_job(job: Job, console: Console) -> None:
    setup = job.experiment().setup
    resolved = setup.resolved
    tokenizer = resolved.tokenizers[resolved.lead]

    def say(text: str) -> None:
        console.print(text, markup=False, highlight=False, soft_wrap=True)

    for split, rows in (("train", setup.train), ("eval", setup.eval)):
        if rows is not None:
            found = rows.lengths
            trained = (
                f", trained {found.trained_mean:.1f} (at most {found.trained_max})"
                if found.trained_max
                else ""
            )
            say(
                f"data.{split}: {len(rows)} rows, {rows.dropped} dropped and {rows.truncated} truncated as overlong"
            )
            say(f"  mean tokens: prompt {found.prompt_mean:.1f} (at most {found.prompt_max}){trained}")
            say(f"  other columns: {', '.join(rows.column_names) or 'none'}")
    for role, spec in resolved.specs.items():
        say(
            f"{role}: {spec.path}, {parameter_count(spec.shape):,} parameters"
            + (f". {spec.notice}" if spec.notice else "")
        )

    examples = setup.train.take(range(min(TRIAL_ROWS, len(setup.train))))
    ids = np.array(tokenizer.encode(TRIAL_RESPONSE, add_special_tokens=False), np.int32)
    samples = [RewardSample(example, ids, TRIAL_RESPONSE, TRIAL_RESPONSE) for example in examples]
    with started_scorers(setup) as scorers:
        for name, scorer in scorers.items():
            try:
                scores = scorer.score(samples, 0)
            except RunError as error:
                raise JobError(str(error)) from None
            shown = [
                "failed" if bad else f"{score:g}"
                for score, bad in zip(scores.values, scores.failed, strict=True)
            ]
            say(f"reward {name}, for {TRIAL_RESPONSE!r} on the first {len(samples)} rows: {', '.join(shown)}")
    say(f"\n{examples[0].where}:")
    console.print(render_example(examples[0], tokenizer))
