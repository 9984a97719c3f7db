"""The second stage of a graph: what its models' files and its data tell only together."""

from dataclasses import dataclass, replace
from functools import cached_property

from .. import data
from ..data.responses.decoding import ResponseDecoder
from ..data.responses.replies import call_end_tokens
from ..data.syntax.stop_strings import StopFinder
from ..data.templates.image_markup import markup_of
from ..data.templates.turns import turn_end
from ..engines.messages import SamplingParams, StopStrings
from ..errors import JobError
from ..graph.nodes import GenerateNode, JudgeNode, in_domain
from .judges import max_question_tokens
from .resolved_graph import ResolvedGraph
from .towers import why_episodes_blind


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """A resolved graph whose data has been read, so that it knows how to sample and where to stop."""

    resolved: ResolvedGraph
    # In tokens, over the training rows and all held-out sets.
    longest_prompt: int
    # The tokens that end the data's turns, which a base model's own files do not list.
    end_tokens: tuple[int, ...]
    rows_have_images: bool = False

    def sees_images(self, role: str) -> bool:
        """Whether any may reach that model: from the rows, or from what episodes bring."""
        may_come = self.rows_have_images or (
            bool(self.resolved.episodes) and not why_episodes_blind(self.resolved, rows_have_images=False)
        )
        return may_come and markup_of(self.resolved.tokenizers[role]) is not None

    @cached_property
    def samplings(self) -> dict[str, SamplingParams]:
        """The distributions of training, by generate call and by `in_domain`."""
        return self._samplings_of(self.resolved.generators, is_evaluation=False)

    @cached_property
    def eval_samplings(self) -> dict[str, SamplingParams]:
        """The distributions of evaluation, likewise."""
        if not (self.resolved.evaluation.model_extra or self.resolved.graph.domains):
            return self.samplings
        return self._samplings_of(self.resolved.eval_generators, is_evaluation=True)

    @cached_property
    def decoders(self) -> dict[str, ResponseDecoder]:
        """What turns responses into text, by generate call."""
        decoders = {}
        for node in self.resolved.generators:
            tokenizer = self.resolved.tokenizers[node.role]
            stop_ids = self.samplings[node.name].stop_ids
            decoders[node.name] = ResponseDecoder(tokenizer, stop_ids, node.generation.skip_special_tokens)
        return decoders

    def stop_ids(self, role: str) -> tuple[int, ...]:
        """Every token at which this model has been trained to stop, or has been stopped."""
        sampled = [self.samplings[node.name].stop_ids for node in self.resolved.samplers if node.role == role]
        return data.stop_token_ids(self.resolved.tokenizers[role], self.end_tokens, *sampled)

    def max_question_tokens(self, node: JudgeNode) -> int:
        """The longest question that a judge takes."""
        samplers = (*self.resolved.samplers, *self.resolved.eval_samplers)
        longest = max(each.generation.episode_tokens for each in samplers if each.name == node.sampler)
        positions = self.resolved.specs[node.role].shape.max_positions
        return max_question_tokens(node, self.longest_prompt + longest, positions)

    def _samplings_of(self, nodes: list[GenerateNode], is_evaluation: bool) -> dict[str, SamplingParams]:
        found = {}
        for node in nodes:
            shared = self._sampling_of(node, is_evaluation)
            found[node.name] = shared
            for domain, given in node.generation.by_domain.items():
                stop_strings = None
                if given.stop:
                    stop_strings = StopStrings(
                        *StopFinder(self.resolved.tokenizers[node.role]).pieces(given.stop)
                    )
                own = replace(shared, max_new_tokens=given.max_new_tokens, stop_strings=stop_strings)
                found[in_domain(node.name, domain)] = own
        return found

    def _sampling_of(self, node: GenerateNode, is_evaluation: bool) -> SamplingParams:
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
        ends: list[int | None] = [*self.resolved.stated_stops[node.role]]
        if node.role in self.resolved.graph.judge_roles:
            ends.append(turn_end(tokenizer, {}).token)
        else:
            ends += self.end_tokens
        if any(each.has_episodes for each in ([given] if is_evaluation else given.trained_domains)):
            # A base model's files do not list the token that ends a call.
            ends += call_end_tokens(tokenizer, given.tool_format)
        stop_ids = data.stop_token_ids(tokenizer, ends, given.stop_token_ids)
        markup = markup_of(tokenizer)
        return SamplingParams(
            placeholder_ids=markup.placeholder_ids if markup else (),
            max_new_tokens=given.max_new_tokens,
            max_total_tokens=given.max_total_tokens,
            min_new_tokens=given.min_new_tokens,
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            stop_ids=stop_ids,
            vocab=vocab,
            records_routes=given.routing_replay,
        )
