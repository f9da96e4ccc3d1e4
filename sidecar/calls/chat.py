"""What a copy's node tells an entry node, so that it can turn a chat into that copy's prompt."""

from typing import NamedTuple


class ChatSettings(NamedTuple):
    """It crosses the hop as a JSON array."""

    template: str
    variables: dict[str, str]  # Such as `bos_token`.
    special_tokens: list[str]
