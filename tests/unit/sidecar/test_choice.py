from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from sidecar.ports.openai.choice import Choice
from sidecar.ports.openai.engines import Output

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
