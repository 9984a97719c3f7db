import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf_ray.engines import batching
from rlhf_ray.engines.batching import PrefixGroup

from . import ranks

GROUPS = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=6)), max_size=8
)


@settings(derandomize=True, deadline=None, database=None)
@given(GROUPS, st.integers(1, 5), st.integers(1, 120), st.booleans(), st.sets(st.integers(0, 20)))
def test_every_sequence_runs_once_within_the_budget(groups, parts, budget, divisible, masked):
    batch = ranks.sequences(groups)
    for index in masked & set(range(len(batch))):
        batch.tokens[index] = batch.tokens[index][:1]
    lengths = [len(tokens) for tokens in batch.tokens]
    whole = batching.prefix_groups(batch.tokens, batch.groups, range(len(batch)), share=True)
    shares = batching.deal_to_ranks(whole, lambda bundle: bundle.tokens(lengths), parts, divisible)
    for cut in (batching.packed_batches, batching.padded_batches):
        batches = [micro for share in shares for micro in cut(share, lengths, budget, divisible)]
        bundles = [bundle for micro in batches for bundle in micro]
        assert sorted(member for bundle in bundles for member in bundle.members) == list(range(len(batch)))
        assert divisible or sorted(bundles) == whole
        for members, prefix in bundles:
            starts = [batch.tokens[member][:prefix].tolist() for member in members]
            assert all(start == max(starts, key=len)[: len(start)] for start in starts)
        for micro in batches:
            indivisible = len(micro) == 1 and (len(micro[0].members) == 1 or not divisible)
            assert indivisible or sum(bundle.tokens(lengths) for bundle in micro) <= budget


def test_groups_are_cut_only_when_that_pays():
    def sizes(groups, parts):
        items = [PrefixGroup(tuple(members), 10) for members in np.arange(groups * 8).reshape(-1, 8).tolist()]
        shares = batching.deal_to_ranks(items, lambda bundle: bundle.tokens([30] * 8 * groups), parts, True)
        return [[len(bundle.members) for bundle in share] for share in shares]

    assert sizes(4, 2) == [[8, 8], [8, 8]]
    assert sizes(3, 2) == [[8, 4], [4, 8]]
