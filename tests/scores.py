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
