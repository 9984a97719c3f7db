"""Reward functions. A reward's process imports their module, so this one imports nothing."""


def vowels(completions, **_):
    return [sum(letter in "aeiouAEIOU" for letter in text) + 0.1 * len(text) for text in completions]


def logged_vowels(completions, log_metric, **_):
    log_metric("length", sum(map(len, completions)) / len(completions))
    return vowels(completions)


def odd_rows_only(completions, answer, **_):
    """None is a reward that does not apply."""
    return [score if row % 2 else None for score, row in zip(vowels(completions), answer, strict=True)]


def every_third_row(completions, answer, **_):
    """All other groups are tied."""
    return [0.0 if row % 3 else score for score, row in zip(vowels(completions), answer, strict=True)]


def explained(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str), "why": f"{len(solution_str)} letters"}


def kind_of(ids):
    return ("right", "right", "wrong", "garbage")[ids[0] % 4]


def fussy(completion_ids, log_extra, **_):
    """Raises for a response that it cannot read, as `int(text)` does. Its score has a bonus, and its `acc` none."""
    kinds = [kind_of(ids) for ids in completion_ids]
    if "garbage" in kinds:
        raise ValueError("this is no number")
    log_extra("acc", [kind == "right" for kind in kinds])
    return [1.5 if kind == "right" else -1.0 for kind in kinds]


def fails_on_the_longest(completion_ids, answer, **_):
    if any(len(ids) >= 7 and row < 2 for ids, row in zip(completion_ids, answer, strict=True)):
        raise ValueError("too long")
    return [len(ids) for ids in completion_ids]


def first_rows_only(completions, answer, **_):
    return [float(row == 0) if row < 5 else None for row in answer]


def last_rows_only(completions, answer, **_):
    return [1.0 if row >= 5 else None for row in answer]


def finished_steps(completions, trainer_state, **_):
    return [trainer_state.global_step] * len(completions)


def by_step_on_most_rows(completion_ids, answer, trainer_state, **_):
    """Every third row is tied, and hardly any other. A score tells in which step it was given."""
    weight = 1 + trainer_state.global_step
    return [
        (row % 3 > 0) * weight * (sum(ids) % 97) / 97 for ids, row in zip(completion_ids, answer, strict=True)
    ]


def against_the_longest(completion_ids, answer, **_):
    """A score depends on the other samples of its call."""
    longest = max(map(sum, completion_ids))
    return [(row % 3 > 0) * sum(ids) / longest for ids, row in zip(completion_ids, answer, strict=True)]


def after_a_wait(completions, **_):
    import time

    time.sleep(8)
    return vowels(completions)
