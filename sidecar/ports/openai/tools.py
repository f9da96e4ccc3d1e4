"""What a chat's tools and reasoning mean for its prompt, its guide and the reading of its reply."""

import json
from functools import lru_cache

from grpc import StatusCode

from mesh.traffic.chats import Message
from mesh.traffic.replies import choosing
from mesh.traffic.replies.choosing import Demand
from mesh.traffic.replies.families import FAMILIES
from mesh.traffic.replies.formats import Kind
from mesh.traffic.replies.reader import Reading
from sidecar.ports.openai import schema
from sidecar.ports.openai.errors import BadRequest, unsupported
from sidecar.ports.openai.formats import Guide
from sidecar.protocols.calls.chat import ChatSettings
from sidecar.protocols.calls.errors import CallError

_ANSWER_ORDER = "Once you need no more tools, answer with JSON that fits this schema: "
_format_of = lru_cache(maxsize=64)(choosing.format_of)


class ToolUse:
    """Takes time in line with the size of the tools. Raises `BadRequest`."""

    def __init__(self, asked: schema.Chat) -> None:
        self._asked, choice = asked, asked.tool_choice
        self.offered = [tool.for_template() for tool in asked.tools]
        self.callable = [] if choice == "none" else self.offered
        self._demand = Demand.REQUIRED if choice == "required" else None
        if not isinstance(choice, str):
            self._demand, name = Demand.NAMED, choice.function.name
            self.callable = [tool for tool in self.offered if tool["function"]["name"] == name]
        elif self.callable and asked.guide and not self._demand:
            self._demand = Demand.CALL_OR_ANSWER  # The caller's guide alone would forbid a call.
        self.added_messages: list[Message] = []
        self.guide = self._guide(self._demand) if self._demand else None

    def _guide(self, demand: Demand) -> Guide:
        answer, field = {"type": "object"}, "tool_choice"
        if demand is Demand.CALL_OR_ANSWER and (own := self._asked.guide):
            if own.kind not in ("json", "json_object"):
                message = f"{own.field} leaves no way to call a tool. Set tool_choice to none."
                raise BadRequest(message, own.field)
            answer, field = json.loads(own.text) if own.kind == "json" else answer, own.field
            # A model that does not know the answer's form takes the calls' form again and again.
            text = _ANSWER_ORDER + json.dumps(answer, ensure_ascii=False)
            self.added_messages = [{"role": "developer", "content": text}]
        is_parallel = self._asked.parallel_tool_calls
        whole = choosing.schema_for(demand, self.callable, is_parallel, answer)
        return Guide.of("json", whole, "tools")._replace(field=field)

    def settings(self, own: ChatSettings) -> ChatSettings:
        is_replaced = self.offered and own.tools_template
        return own._replace(template=own.tools_template) if is_replaced else own

    def variables(self, model: str, template: str) -> dict[str, object]:
        """As in vLLM, an effort also turns thinking on or off where a template has that switch."""
        given, effort = (
            dict[str, object](self._asked.chat_template_kwargs),
            self._asked.reasoning_effort,
        )
        if not effort:
            return given
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if any(name in template for name in implied) or (
            effort == "none" and "think" not in template
        ):
            return implied | given
        raise unsupported(model, "reasoning_effort", "its chat template does not read it")

    def reading(self, model: str, settings: ChatSettings) -> Reading | None:
        """Returns None if the model's reply is plain text. Raises `CallError`."""
        try:
            end_token = settings.variables.get("eos_token", "")
            form = _format_of(settings.response_template, settings.template, end_token)
        except (ValueError, RecursionError) as error:
            details = f"{model} cannot chat: its response_template {error}"
            raise CallError(StatusCode.FAILED_PRECONDITION, details) from None
        if not self.callable:
            form = form.without_tools()
        elif not form.has(Kind.CALLS):
            raise BadRequest(
                f"{model} cannot call tools, as the format of its calls is not known. Set "
                "response_template in its model file to a JSON file in its folder, or to one of "
                f"{', '.join(n for n, each in FAMILIES.items() if each.has(Kind.CALLS))}.",
                "tools",
                "unsupported_parameter",
            )
        elif self._demand:
            form = choosing.under(self._demand, form, self.callable)
        if self.callable and settings.drops_special_tokens:
            if form.is_lost_without(settings.special_tokens):
                raise BadRequest(
                    f"{model} cannot call tools, as it removes the special tokens that mark its "
                    "calls. Set the parameter skip_special_tokens of its postprocessing to false.",
                    "tools",
                    "unsupported_parameter",
                )
        if not any(True for _ in form.markers()):
            return None
        is_guided = bool(self.guide or self._asked.guide)
        return Reading(form, self.callable, 0, is_guided, self._asked.parallel_tool_calls)
