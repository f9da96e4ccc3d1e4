from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from sidecar.ports.openai.choice import Choice
from sidecar.ports.openai.engines import Output
from sidecar.ports.openai.logprobs import Candidate, Token, UpToStop

TEXTS = st.text("ab🥞", max_size=20)


@given(TEXTS, st.lists(TEXTS.filter(bool), max_size=1), st.lists(st.integers(0, 80)))
def test_however_tokens_cut_the_bytes_the_text_ends_before_the_stop_word(text, stop_words, cuts):
    choice, data = Choice(stop_words=stop_words), text.encode()
    tokens = [data[start:end] for start, end in pairwise([0, *sorted(cuts), 80])]
    said = [choice.add(Output(t, None, None, 1)) for t in tokens]

    assert "".join(said) + choice.end() == (text.partition(*stop_words)[0] if stop_words else text)
    assert choice.stopped == any(word in text for word in stop_words)


def test_the_count_of_tokens_tells_the_finish_reason_where_the_model_does_not():
    def reason(reported, tokens):
        choice = Choice(limit=3)
        choice.add(Output(b"", reported, 1, tokens))
        return choice.finish_reason

    assert [reason(None, 3), reason(None, 2), reason(None, None)] == ["length", "stop", "stop"]
    assert reason("stop", 3) == "stop"


def test_of_replies_that_repeat_the_text_only_what_is_new_is_passed_on():
    choice = Choice(accumulates=True)
    replies = "a", "a", "a \N{REPLACEMENT CHARACTER}", "a 🥞", "a 🥞 ", "a 🥞. b"
    said = [choice.add(Output(text.encode(), None, None, None)) for text in replies]
    assert said == ["a", "", " ", "🥞", " ", ". b"]


@given(TEXTS, st.lists(TEXTS.filter(bool), max_size=1), st.lists(st.integers(0, 80)), st.data())
def test_a_choice_that_moves_after_any_byte_has_the_same_text(text, stop_words, cuts, data):
    choice, whole = Choice(stop_words=stop_words), text.encode()
    tokens = [whole[start:end] for start, end in pairwise([0, *sorted(cuts), 80])]
    before = tokens[: data.draw(st.integers(0, len(tokens)))]
    said = [choice.add(Output(token, None, 5, 1)) for token in before]
    if not choice.is_finished:
        choice.written.rewind()
        choice.resume(b"", stop_words)
        said.append(choice.add(Output(whole.removeprefix(choice.written.text), None, 9, 1)))

    assert "".join(said) + choice.end() == (text.partition(*stop_words)[0] if stop_words else text)
    assert choice.input_tokens == 5 or not before


def test_a_stop_word_whose_start_an_engine_has_let_through_ends_the_choice_after_a_move():
    def said(*rest):
        choice = Choice()
        texts = [choice.add(Output(b"an EN", None, 1, 1))]
        choice.resume(b"", ["END"])
        texts += [choice.add(Output(text, None, 1, 1)) for text in rest]
        return "".join(texts) + choice.end(), choice.stopped

    assert said(b"D of it") == ("an EN", True)
    assert said(b"", b"TRY E", b"N") == ("an ENTRY EN", False)
    assert said() == ("an EN", False)


def test_a_choice_at_its_limit_has_no_need_to_move():
    choice = Choice(limit=2)
    finished = [(choice.add(Output(b"a", None, None, None)), choice.is_finished) for _ in range(2)]
    assert finished == [("a", False), ("a", True)]


def test_logprobs_still_spell_the_text_if_a_copy_dies_with_some_of_it():
    def add(text, token, reason=None):
        chosen = Candidate(token, -1.0)
        return choice.add(Output(text, reason, 1, 1, (Token(chosen, [chosen]),)))

    choice = Choice(logprobs=UpToStop(["END"]), held_characters=2)
    said = add(b"on", "one ") + add(b"e tw", "two ")
    choice.written.rewind()
    choice.resume(b"", ())
    said += add(b"", "o ") + add(b"o three", "three", "length")
    assert said == "one two three"
    assert [token.chosen.text for token in choice.take_logprobs()] == ["one ", "two ", "three"]
    assert choice.output_tokens == 3


def test_a_token_whose_text_has_died_with_its_copy_has_its_logprob_once():
    choice, chosen = Choice(logprobs=UpToStop([])), Candidate("", -1.0)
    for text in (b"a", b"", None, b"", "é".encode()):
        if text is None:
            choice.written.rewind()
            choice.resume(b"", ())
        else:
            choice.add(Output(text, None, 1, 1, (Token(chosen, [chosen]),)))
    assert len(choice.take_logprobs()) == choice.output_tokens == 3


def test_replies_that_outnumber_the_limit_are_not_taken_for_tokens():
    choice = Choice(limit=2)
    for character in b"Hello":
        choice.add(Output(bytes([character]), None, None, None))
    assert (choice.is_finished, choice.finish_reason) == (False, "stop")
