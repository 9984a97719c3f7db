"""Text in pieces, against the tokenizer's decoding of the whole."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from rlhf_ray.serve.text import StreamedText

from .. import tiny


def sentencepiece():
    """As Llama 2's: it drops a text's first space, and spells unknown characters in bytes."""
    vocab = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(vocab)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


BYTES, PIECES = tiny.tokenizer(), sentencepiece()
TEXTS = st.text("ab é字🙂", min_size=1, max_size=12)


def pieces(answer, tokens):
    return [answer.add(token) for token in tokens if not answer.stopped] + [answer.finish()]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "sentencepiece"])
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(prompt=TEXTS, text=TEXTS, stop=st.text("ab 🙂", min_size=1, max_size=3))
def test_pieces_join_to_the_text_before_the_stop(tokenizer, prompt, text, stop):
    before, whole = tokenizer.encode(prompt + "b"), tokenizer.encode(prompt + "b" + text)
    answer = StreamedText(tokenizer, [stop], before)
    assert "".join(pieces(answer, whole[len(before) :])) == text.partition(stop)[0]
    assert answer.stopped == (stop in text)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.integers(0, tiny.TOKENS - 1), max_size=20))
def test_any_tokens_join_to_their_decoding(tokens):
    answer = StreamedText(BYTES, skipped={tiny.BOS_ID, tiny.START_ID, tiny.EOS_ID})
    assert "".join(pieces(answer, tokens)) == BYTES.decode(tokens, skip_special_tokens=True)


def test_text_is_held_only_while_it_is_unfinished_or_may_be_a_stop():
    assert pieces(StreamedText(BYTES, ["xz"]), BYTES.encode("é!xyx")) == ["", "é", "!", "", "xy", "", "x"]


def test_text_goes_on_after_a_byte_that_is_no_character():
    tokens = PIECES.convert_tokens_to_ids(["a", "<0x0A>", "<0xF0>", "a", "b"])
    assert "".join(pieces(StreamedText(PIECES), tokens)) == b"a\n\xf0ab".decode(errors="replace")


def test_a_prompt_that_ends_in_a_broken_character_is_not_repeated():
    answer = StreamedText(BYTES, prompt=BYTES.encode("a\ufffd"))
    assert "".join(pieces(answer, BYTES.encode("b"))) == "b"
