"""The fields of OpenAI's requests, and their validation."""

from sidecar.ports.openai.schema.chat import Chat
from sidecar.ports.openai.schema.fields import Fields
from sidecar.ports.openai.schema.generating import Generating
from sidecar.ports.openai.schema.limits import MOST_CHOICES
from sidecar.ports.openai.schema.parsing import R, document_of, parse, validated
from sidecar.ports.openai.schema.texts import Completion, Detokenizing, Embedding, Tokenizing

__all__ = [
    "MOST_CHOICES",
    "Chat",
    "Completion",
    "Detokenizing",
    "Embedding",
    "Fields",
    "Generating",
    "R",
    "Tokenizing",
    "document_of",
    "parse",
    "validated",
]
