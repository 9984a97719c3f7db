import json
from collections import Counter

import pytest

import rlhf_ray as rr


@pytest.fixture
def drawn(models, tmp_path):
    """The prompts at some positions of the stream, from sources of 50 and 3 rows."""
    for name, count in (("a", 50), ("b", 3)):
        rows = ({"prompt": f"{name}{row}"} for row in range(count))
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def draw(positions, **keys):
        data = {"train": [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], "shuffle": True, **keys}
        setup = rr.Experiment(rr.algorithms.generate(models.actor, {"max_new_tokens": 4}), data).setup
        return [example.prompt for example in setup.examples_at(positions)]

    return draw


def test_each_batch_has_the_weights_shares_and_each_source_its_own_epochs(drawn):
    prompts = drawn(range(200), weights=[1, 3])
    assert all(sum("a" in text for text in prompts[first : first + 8]) == 2 for first in range(0, 200, 8))
    counts = Counter(prompts)
    assert (len(counts), counts["a7"], counts["b1"]) == (53, 1, 50)
    assert drawn(range(77, 99), weights=[0.25, 0.75]) == prompts[77:99]


def test_max_rows_holds_for_each_source(drawn):
    assert sorted(drawn(range(4), max_rows=2)) == ["a0", "a1", "b0", "b1"]


def test_a_weight_for_each_source_is_required(drawn):
    with pytest.raises(rr.JobError, match="weights has 3 entries, but train has 2"):
        drawn(range(4), weights=[1, 1, 1])
