"""Stop strings are found in tokens exactly where decoding would first show them."""

import random
from dataclasses import replace

import pytest

import rlhf_ray as rr
from rlhf_ray.data.syntax.stop_strings import StopFinder
from rlhf_ray.engines.generation.protocol import GenerationRequest
from rlhf_ray.engines.messages import SamplingParams, StopStrings

from .. import harness, tiny

STRINGS = ["the a", "he", "\n\n", "é→", " an"]


def first_end(tokenizer, ids, strings):
    ends = range(1, len(ids) + 1)
    return next((end for end in ends if any(each in tokenizer.decode(ids[:end]) for each in strings)), None)


@pytest.mark.parametrize("string", STRINGS)
def test_across_tokens_inside_them_and_inside_characters(string):
    tokenizer, rng, ended = tiny.tokenizer(), random.Random(0), 0
    stops = StopStrings(*StopFinder(tokenizer).pieces([string]))
    for _ in range(200):
        text = "x" + "".join(
            rng.choices(["the", " ", "a", "n", "\n", "é", "→", "è", "h", "e", string[:-1]], k=14)
        )
        ids = tokenizer.encode(text, add_special_tokens=False)
        found = next((end for end in range(1, len(ids) + 1) if stops.end_at(ids, end)), None)
        assert found == first_end(tokenizer, ids, [string]), text
        ended += found is not None
    assert 10 < ended < 200


def test_a_requests_own_stop_string_holds_across_a_pause_and_before_min_new_tokens():
    tokenizer = tiny.tokenizer()
    stops = StopStrings(*StopFinder(tokenizer).pieces(["xyz"]))
    x, y, z = tokenizer.encode("xyz")
    request = GenerationRequest([x], [0], [0], SamplingParams(min_new_tokens=9), stop_strings=stops)
    assert request.stops([x, y, z])
    assert not request.stops([y, z])
    assert replace(request, begun=[x], sampled=1).stops([y, z])


def test_a_response_is_the_free_one_cut_after_the_first_stop_string(models, pool):
    def responses(**keys):
        graph = rr.algorithms.generate(models.actor, {"max_new_tokens": 40, "samples_per_prompt": 4, **keys})
        job = rr.Experiment(graph, harness.PROMPTS, batch_size=4)
        return harness.train(job, pool, {"actor_gen": {"devices": "0-3", "tp": 2, "pp": 2}}, steps=1).samples

    strings, ends = ["h", "an", "7"], []
    for free, cut in zip(responses(), responses(stop=strings), strict=True):
        ends.append(first_end(tiny.tokenizer(), free["response_ids"], strings))
        assert cut["response_ids"] == free["response_ids"][: ends[-1]]
        assert cut["truncated"] == (free["truncated"] and not ends[-1])
    assert any(ends)
