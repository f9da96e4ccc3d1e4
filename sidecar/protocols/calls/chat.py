"""What a copy's node tells an entry node, so that it can turn a chat into that copy's prompt."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

# Release 0.1.0 takes a JSON array of exactly three items. The other fields travel among the
# template's variables, under a name that no template can spell.
_LATER_FIELDS = "triton-mesh"

MOST_TOKENIZED_BYTES = 2 * 2**20  # In one call of a copy's tokenizer.


class ChatSettings(NamedTuple):
    template: str
    variables: dict[str, str]  # Such as `bos_token`.
    special_tokens: list[str]
    # What the model's tokenizer adds to any text, as far as its files show.
    start_tokens: Sequence[str] = ()
    end_tokens: Sequence[str] = ()
    doubtful_start: str = ""  # A token of which they do not settle whether it is added.
    start_takes_spaces: bool = False  # The start token swallows the white space after it.
    context_tokens: int = 0  # The most that prompt and answer may come to. 0 if it is not known.
    is_engine: bool = False  # vLLM or TensorRT-LLM, which stop by themselves at a full context.
    response_template: str = ""  # A family's name, or a template as JSON.
    tools_template: str = ""  # It takes the place of `template` in a chat with tools.
    drops_special_tokens: bool = False  # From its answers, and no request can change that.
    markers: Sequence[str] = ()  # Tokens of the template's, which no tool's result may spell.

    def for_peer(self) -> list[Any]:
        later = dict(zip(self._fields[3:], self[3:], strict=True))
        return [self.template, {**self.variables, _LATER_FIELDS: later}, self.special_tokens]

    @classmethod
    def from_peer(cls, reply: bytes) -> Self:
        template, variables, special_tokens = json.loads(reply)
        # Release 0.1.0 says nothing of the tokenizer, which leaves its start token in doubt.
        later = variables.pop(_LATER_FIELDS, {"doubtful_start": variables.get("bos_token", "")})
        known = {field: later[field] for field in cls._fields if field in later}
        return cls(template, variables, special_tokens, **known)
