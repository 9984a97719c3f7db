"""Guesses a sample's next tokens from what followed its last few in its prompt and its group. Loads no torch."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

# Of the last tokens that are compared.
_LONGEST_MATCH = 6
# A place has that many times the votes of one that matches a token less.
_VOTES_PER_TOKEN = 3.0
# The latest places of a token that are compared, and the best of them that vote.
_MOST_PLACES = 1024
_MOST_VOTERS = 24
# The place before every start and after every end. It has no token.
_NOWHERE = 0


class SuffixIndex:
    """A prompt and its responses. Those grow side by side, so each token is linked to its neighbours."""

    def __init__(self, prompt: np.ndarray, responses: Sequence[list[int]]) -> None:
        """It goes on reading the lists of `responses`, to which their samples append."""
        self._responses = responses
        # By place: the token, and the places before and after it.
        self._links = np.array([[-1], [_NOWHERE], [_NOWHERE]], np.int32)
        self._size = 1
        prompt_end = self._append_tokens(_NOWHERE, prompt)
        # By response: the place of its last token, and how many of its tokens have one.
        self._ends = [prompt_end] * len(responses)
        self._counts = [0] * len(responses)

    def guess_tokens(self, number: int, count: int) -> list[int]:
        """Up to `count` tokens that may follow that response. There are none if its last token is new."""
        self._catch_up()
        tokens, _, after = self._links
        voters = self._find_voters(self._ends[number])
        guesses: list[int] = []
        while voters and len(guesses) < count:
            votes: dict[int, float] = defaultdict(float)
            followers = defaultdict(list)
            for place, weight in voters:
                following = after.item(place)
                if following != _NOWHERE:
                    token = tokens.item(following)
                    votes[token] += weight
                    followers[token].append((following, weight))
            if not votes:
                break
            guesses.append(max(votes, key=votes.__getitem__))
            voters = followers[guesses[-1]]
        return guesses

    def _find_voters(self, end: int) -> list[tuple[int, float]]:
        """The places whose last tokens are most like those up to `end`, with their weights."""
        tokens, before, after = self._links
        places = np.flatnonzero(tokens[: self._size] == tokens[end])[-_MOST_PLACES:]
        places = places[after[places] != _NOWHERE]
        lengths = np.zeros(len(places))
        is_matching = np.ones(len(places), bool)
        earlier = places
        for _ in range(_LONGEST_MATCH - 1):
            end = before[end]
            earlier = before[earlier]
            is_matching &= tokens[earlier] == tokens[end]
            lengths += is_matching
        # The latest comes first, and so wins a tie.
        best = np.argsort(lengths, kind="stable")[: -_MOST_VOTERS - 1 : -1]
        return list(zip(places[best].tolist(), (_VOTES_PER_TOKEN ** lengths[best]).tolist(), strict=True))

    def _catch_up(self) -> None:
        for number, response in enumerate(self._responses):
            if len(response) > self._counts[number]:
                self._ends[number] = self._append_tokens(self._ends[number], response[self._counts[number] :])
                self._counts[number] = len(response)

    def _append_tokens(self, end: int, new: Sequence[int] | np.ndarray) -> int:
        """Links them to the place `end`, and gives the place of their last."""
        start = self._size
        stop = start + len(new)
        if stop > self._links.shape[1]:
            self._links = np.pad(self._links, ((0, 0), (0, stop)))
        tokens, before, after = self._links
        tokens[start:stop] = new
        before[start:stop] = range(start - 1, stop - 1)
        after[start : stop - 1] = range(start + 1, stop)
        before[start] = end
        if end != _NOWHERE:
            after[end] = start
        self._size = stop
        return stop - 1
