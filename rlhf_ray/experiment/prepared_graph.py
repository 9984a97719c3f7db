"""The second stage of a graph: what its models' files and its data tell only together."""

from dataclasses import dataclass
from functools import cached_property

from .. import data
from ..data.responses.decoding import ResponseDecoder
from ..data.responses.replies import call_end_tokens
from ..data.syntax.stop_strings import StopFinder
from ..engines.messages import SamplingParams, StopStrings
from ..errors import JobError
from ..graph.nodes import GenerateNode
from .resolved_graph import ResolvedGraph


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """A resolved graph whose data has been read, so that it knows how to sample and where to stop."""

    resolved: ResolvedGraph
    # In tokens, over the training rows and all held-out sets.
    longest_prompt: int
    # The tokens that end the data's turns, which a base model's own files do not list.
    end_tokens: tuple[int, ...]

    @cached_property
    def samplings(self) -> dict[str, SamplingParams]:
        """The distributions of training, by generate call."""
        return {node.name: self._sampling_of(node) for node in self.resolved.samplers}

    @cached_property
    def eval_samplings(self) -> dict[str, SamplingParams]:
        """The distributions of evaluation, by generate call."""
        if not self.resolved.evaluation.model_extra:
            return self.samplings
        return {node.name: self._sampling_of(node) for node in self.resolved.eval_samplers}

    @cached_property
    def decoders(self) -> dict[str, ResponseDecoder]:
        """What turns responses into text, by generate call."""
        decoders = {}
        for node in self.resolved.samplers:
            tokenizer = self.resolved.tokenizers[node.role]
            stop_ids = self.samplings[node.name].stop_ids
            decoders[node.name] = ResponseDecoder(tokenizer, stop_ids, node.generation.skip_special_tokens)
        return decoders

    def stop_ids(self, role: str) -> tuple[int, ...]:
        """Every token at which this model has been trained to stop, or has been stopped."""
        sampled = [self.samplings[node.name].stop_ids for node in self.resolved.samplers if node.role == role]
        return data.stop_token_ids(self.resolved.tokenizers[role], self.end_tokens, *sampled)

    def _sampling_of(self, node: GenerateNode) -> SamplingParams:
        given = node.generation
        tokenizer = self.resolved.tokenizers[node.role]
        shape = self.resolved.specs[node.role].shape
        vocab = min(len(tokenizer), shape.vocab)
        if any(token >= vocab for token in given.stop_token_ids):
            raise JobError(f"generation.stop_token_ids has an id beyond the vocabulary of {vocab} tokens.")
        if given.routing_replay and not (shape.experts and shape.splittable):
            raise JobError(
                f"generation.routing_replay needs a model with experts of a known family, which {node.role} is not."
            )
        ends = [*self.resolved.stated_stops[node.role], *self.end_tokens]
        if given.has_episodes:
            # A base model's files do not list the token that ends a call.
            ends += call_end_tokens(tokenizer, given.tool_format)
        stop_ids = data.stop_token_ids(tokenizer, ends, given.stop_token_ids)
        stop_strings = None
        if given.stop:
            stop_strings = StopStrings(*StopFinder(tokenizer).pieces(given.stop))
        return SamplingParams(
            max_new_tokens=given.max_new_tokens,
            min_new_tokens=given.min_new_tokens,
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            stop_ids=stop_ids,
            vocab=vocab,
            stop_strings=stop_strings,
            records_routes=given.routing_replay,
        )
