"""Works out from a tokenizer's files what `transformers` would make of them.

The files are a model's own, so any value in them may have the wrong type.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

Document = dict[str, Any]


class _Class(NamedTuple):
    """The defaults of a tokenizer class, for what its config leaves out."""

    bos_token: str
    eos_token: str
    add_bos_token: bool


_END_OF_TEXT = _Class("<|endoftext|>", "<|endoftext|>", False)
_CLASSES = {
    "CodeLlamaTokenizer": _Class("<s>", "</s>", True),
    "CohereTokenizer": _Class("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>", True),
    "GemmaTokenizer": _Class("<bos>", "<eos>", True),
    "GPT2Tokenizer": _END_OF_TEXT,
    "GPTNeoXTokenizer": _END_OF_TEXT,
    "LlamaTokenizer": _Class("<s>", "</s>", True),
}
# For a template that spells out its start token, and comes with no tokenizer's files.
_START_TOKENS = re.compile(r"<(s|bos|BOS_TOKEN|\|begin_of_text\||\|startoftext\|)>")
_LLAMA_3_START = "<|begin_of_text|>"  # Its config does not say that this is added.


class Additions(NamedTuple):
    """What a tokenizer adds to every text."""

    start: list[str]
    end: list[str]
    doubtful_start: str = ""  # A token that it may or may not add, whatever `start` says.


class TokenizerFiles:
    def __init__(self, config: Document, tokens_map: Document, serialized: str) -> None:
        """Takes tokenizer_config.json, special_tokens_map.json and the text of tokenizer.json,
        whose vocabulary may be cut out. Each is empty if the model has no such file."""
        self._config, self._tokens_map = config, tokens_map
        self._class = _CLASSES.get(str(config.get("tokenizer_class")).removesuffix("Fast"))
        self._post_processors = _members(serialized, "post_processor")
        listed = (*_members(serialized, "added_tokens"), config.get("added_tokens_decoder"))
        self._added = [t for each in listed for t in _values(each) if isinstance(t, dict)]

    def variables(self) -> dict[str, str]:
        """The tokens that a template can name, such as `bos_token`."""
        named: Document = (self._class._asdict() if self._class else {}) | self._config
        if "added_tokens_decoder" not in self._config:  # Which has replaced the older file.
            named |= self._tokens_map
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named |= extra
        return {k: _text(v) for k, v in named.items() if k.endswith("_token") and _text(v)}

    def special_tokens(self) -> list[str]:
        found = [*self.variables().values(), *(t for t in self._added if t.get("special"))]
        for document in (self._config, self._tokens_map):
            found += (token for key, token in document.items() if key.endswith("_token"))
            found += _values(document.get("additional_special_tokens"))
            found += _values(document.get("extra_special_tokens"))
        return sorted(set(map(_text, found)) - {""})

    def markers(self, template: str) -> list[str]:
        """The added tokens that the template writes, such as `</tool_response>`. Many are not
        called special, though the model reads them as the chat's structure."""
        texts = set(map(_text, self._added))
        return sorted(text for text in texts if text.startswith(("<", "[")) and text in template)

    def takes_spaces_after(self, token: str) -> bool:
        return any(_text(each) == token and each.get("rstrip") for each in self._added)

    def additions(self, template: str) -> Additions:
        """Returns the tokens that the tokenizer adds. transformers 5 goes by the post-processor in
        tokenizer.json. In transformers 4, some classes replace it with one made from
        `add_bos_token`. The start is in doubt where the two disagree, or there is no such file."""
        variables, spelt = self.variables(), _START_TOKENS.search(template)
        bos, eos = variables.get("bos_token", spelt[0] if spelt else ""), variables.get("eos_token")
        adds_bos = self._config.get("add_bos_token", self._class and self._class.add_bos_token)
        if self._post_processors:
            start, end = _added_by(self._post_processors[0])
            agree = adds_bos is None or bool(adds_bos) == (bos in start)
            return Additions(start, end, "" if agree else bos)
        if adds_bos is None:
            adds_bos = bos == _LLAMA_3_START
        adds_eos = self._config.get("add_eos_token")
        return Additions([bos] if bos and adds_bos else [], [eos] if eos and adds_eos else [], bos)


def _added_by(processor: Any) -> tuple[list[str], list[str]]:
    """The tokens that a post-processor puts before a text, and those that it puts after."""
    start: list[str] = []
    end: list[str] = []
    match processor:
        case {"type": "Sequence", "processors": list(steps)}:
            for before, after in map(_added_by, steps):
                start, end = before + start, end + after
        case {"type": "TemplateProcessing", "single": list(pieces), "special_tokens": dict(named)}:
            side = start
            for piece in pieces:
                match piece:
                    case {"SpecialToken": {"id": str(name)}} if isinstance(named.get(name), dict):
                        side += filter(None, map(_text, _values(named[name].get("tokens"))))
                    case {"Sequence": _}:
                        side = end
        case {"cls": [str(first), _], "sep": [str(last), _]} if (
            first and last
        ):  # BERT's, RoBERTa's.
            start, end = [first], [last]
    return start, end


def _members(serialized: str, key: str) -> list[object]:
    """The value of a key in tokenizer.json, or nothing. The whole is too large to be worth parsing.
    A word of the vocabulary may be spelt like the key, but has a number for its value."""
    if found := re.search(rf'"{key}"\s*:\s*(?=[\[{{n])', serialized):
        with suppress(json.JSONDecodeError, RecursionError):
            return [json.JSONDecoder().raw_decode(serialized, found.end())[0]]
    return []


def _values(collection: object) -> list[Any]:
    if isinstance(collection, dict):
        return list(collection.values())
    return collection if isinstance(collection, list) else []


def _text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
