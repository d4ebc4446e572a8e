"""From token ids to text, under the kinds of tokenizer that models have."""

import pytest
from hypothesis import given, strategies as st

from prism_infer import Policy
from prism_infer.prompts.text import TextStream
from prism_infer.prompts.vocabulary import Vocabulary
from tiny import make_tokenizer, reciting_model, sentencepiece_tokenizer

TOKENIZERS = {
    "byte-level": make_tokenizer(),
    "byte-fallback": sentencepiece_tokenizer(),
    "SentencePiece": sentencepiece_tokenizer(byte_fallback=False),
}
VOCABULARIES = {kind: Vocabulary(tokenizer) for kind, tokenizer in TOKENIZERS.items()}


def streamed(kind, ids, **options):
    """The text after each token, and then the final one."""
    stream, texts = TextStream(VOCABULARIES[kind], **options), []
    for token in ids:
        if not stream.stopped:
            stream.push(token)
            texts.append(stream.text(final=False))
    return [*texts, stream.text(final=True)]


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(data=st.data(), skip=st.booleans())
def test_any_tokens_decode_streamed_as_they_do_whole(kind, data, skip):
    vocabulary = VOCABULARIES[kind]
    ids = data.draw(st.lists(st.integers(0, vocabulary.size - 1), max_size=30))
    *growing, final = streamed(kind, ids, skip_special_tokens=skip, new_turn=True)
    assert all(later.startswith(earlier) for earlier, later in zip(growing, [*growing[1:], final], strict=False))
    kept = [token for token in ids if not (skip and token in vocabulary.special)]
    whole = b"".join(map(vocabulary.bytes_of, kept)).decode(errors="replace")
    assert final == (whole if kind == "byte-level" else whole.removeprefix(" "))
    if "\ufffd" not in whole:  # beside a stray byte, the library's byte fallback also spoils whole characters
        assert final == TOKENIZERS[kind].backend_tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=20), stop=st.text("aé\n", min_size=1)
)
def test_text_comes_back_up_to_its_stop_string(kind, text, stop):
    text = "x" + text + "aé\n"
    ids = TOKENIZERS[kind](text, add_special_tokens=False)["input_ids"]
    *growing, final = streamed(kind, ids, stop=[stop], skip_special_tokens=False, new_turn=True)
    assert final == text.partition(stop)[0] and all(final.startswith(part) for part in growing)


def recite(tokenizer, pieces, prompt="hi", **sampling):
    policy = Policy.from_model(reciting_model(tokenizer, pieces), tokenizer, ["a"])
    return policy.generate([prompt], max_new_tokens=9, **sampling)[0].text


def test_a_stray_byte_spoils_no_character_beside_it():
    assert recite(sentencepiece_tokenizer(), ["<0x0A>", "<0xF0>", "▁P", "<0xC3>", "<0xA9>", "<0xE2>"]) == "\n� Pé�"


@pytest.mark.parametrize("byte_fallback", [True, False])
def test_a_leading_space_stays_where_the_reply_continues_the_prompt(byte_fallback):
    prefilled = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Go to"}]
    assert recite(sentencepiece_tokenizer(byte_fallback), ["▁P", "!"]) == "P!"
    assert recite(sentencepiece_tokenizer(byte_fallback), ["▁P", "!"], prefilled) == " P!"
    assert recite(sentencepiece_tokenizer(byte_fallback, None), ["▁P", "!"], "Go to") == " P!"


@pytest.mark.parametrize(("stop", "text"), [("<pad>", "xy"), ("y<pad>z", "x"), ("yz", "x"), ("pad", "xy")])
def test_a_stop_string_may_hold_a_special_token(stop, text):
    assert recite(make_tokenizer(), ["x", "y", "<pad>", "z", "w"], stop=[stop]) == text
