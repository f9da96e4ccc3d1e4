import pytest

from sidecar.ports.openai import logprobs
from sidecar.ports.openai.logprobs import Candidate, Token, UpToStop


def tokens(*texts):
    return [Token(Candidate(text, -1), []) for text in texts]


@pytest.mark.parametrize(
    ("written", "reason", "kept"),
    [
        ("one| |E|N|D", "stop", "one| "),
        ("one| E|ND.", "stop", "one| E"),  # A part of that token is in the text.
        ("END", "stop", ""),
        ("one|E|N", "length", "one|E|N"),
        ("one|E|N|</s>", "stop", "one|E|N|</s>"),
        ("END|and|more|</s>", "stop", "END|and|more|</s>"),  # As `min_tokens` allows.
    ],
)
def test_the_tokens_of_a_stop_word_are_left_out(written, reason, kept):
    cutter, (*early, last) = UpToStop(["END", "?"]), tokens(*written.split("|"))
    sent = [each for token in early for each in cutter.add([token], None)]
    sent += cutter.add([last], reason)
    assert "|".join(token.chosen.text for token in sent) == kept
    assert list(UpToStop(["END", "?"]).add([*early, last], reason)) == sent


def test_without_stop_words_no_token_waits():
    assert list(UpToStop(()).add(tokens("a"), None)) == tokens("a")


def test_the_chosen_token_comes_first_in_vllms_output_and_infinity_becomes_a_number():
    [token] = logprobs.read(
        b'[{"9": {"logprob": -Infinity, "rank": 7, "decoded_token": "x"},'
        b' "3": {"logprob": -0.5, "rank": 1, "decoded_token": "y"}}]'
    )
    assert token == (("x", -9999), [("y", -0.5), ("x", -9999)])


@pytest.mark.parametrize("output", [b"", b"7", b"[{}]", b"[[]]", b'[{"1": {"logprob": 0}}]'])
def test_any_other_form_is_an_error(output):
    with pytest.raises(ValueError):
        logprobs.read(output)
