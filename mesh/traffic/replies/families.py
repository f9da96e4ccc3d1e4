# ruff: noqa: RUF001
r"""The formats of the known families of models, and the signs of each in a chat template.

The patterns are for the `regex` package. In a closing pattern, `\G` is the start of the region and
`\K` drops what has matched so far. Together they skip a marker that lies inside an argument.
"""

from re import escape

from mesh.traffic.replies.formats import PLAIN, Format, Json, Kind, Region

_AT_START = r"(?<=\A\s*)"
_NAME = r"(?P<name>[\w.:/-]+)"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_END_OF_JSON = rf'\G\s*([{{\[](?:{_STRING}|[^"{{}}\[\]]++|(?1))*+[}}\]])\K'
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_AS_WRITTEN = {"name": "text", "args": {"strip": False}}
_AS_JSON = {"name": "json", "args": {"allow_non_json": True}}


def _after_json(closer: str) -> str:
    return rf'\G(?:{_STRING}|[^"])*?\K(?:{closer})'


def _reasoning(opener: str, closer: str, *others: str) -> Region:
    """Reasoning can only start a reply. Any of the `others` ends it too, and is not part of it."""
    closing = "|".join((escape(closer), *(f"(?={escape(other)})" for other in others)))
    field = {"open_pattern": rf"{escape(opener)}(?<=\A\s*{escape(opener)})"}
    field |= {"close_pattern": closing} if others else {"close": closer}
    return Region(Kind.REASONING, field, closes=(closer, *others), opens_first=(opener,))


def _markup(*markers: str, pattern: str = "", needs_tools: bool = True) -> Region:
    field: Json = {"open_pattern": pattern} if pattern else {"open": markers}
    return Region(Kind.MARKUP, field, markers, needs_tools=needs_tools)


def _calls(
    opening: str,
    closing: str,
    opens: tuple[str, ...] = (),
    closes: tuple[str, ...] = (),
    opens_first: tuple[str, ...] = (),
    **more: object,
) -> Region:
    """The region holds a call's arguments if its opening has the name, and else whole calls."""
    field: Json = {"open_pattern": opening, "content": "json"}
    field |= {"close_pattern": closing} if closing else {}
    field |= {"transform": _NAMED} if "(?P<name>" in opening else {}
    return Region(Kind.CALLS, field | more, opens, closes, opens_first, needs_tools=True)


def _tags(pattern: str, **more: object) -> Json:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern, **more}}


def _typed_tags(pattern: str, of_strings: str) -> Json:
    """For tags whose group `type` says whether the value is a string or JSON."""
    by_type = {"group": "type", "parsers": {of_strings: _AS_WRITTEN}}
    return _tags(pattern, value_parser=_AS_JSON, value_parser_by=by_type)


def _family(*regions: Region, ends: tuple[str, ...] = ()) -> Format:
    return Format((PLAIN, *regions), ends)


_THINK = _reasoning("<think>", "</think>")
_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")

_HERMES = _family(
    _THINK,
    _calls(
        r"<tool_call>(?=\s*[{\[])", _after_json("</tool_call>"), ("<tool_call>",), ("</tool_call>",)
    ),
    ends=_QWEN_ENDS,
)

_QWEN_XML = _family(
    _reasoning("<think>", "</think>", "<tool_call>\n<function="),
    _calls(
        rf"(?:<tool_call>\s*)?<function={_NAME}>(?=\s*(?:<parameter=|</function>))",
        r"</function>\s*(?:</tool_call>|(?<=\n)(?=<function=)|\Z)",
        ("<tool_call>", "<function="),
        ("</tool_call>",),
        **_tags(
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?"
            r"(?:</parameter>\s*(?=<parameter=|\Z)|(?<=\n)(?=<parameter=)|\Z)"
        ),
    ),
    ends=_QWEN_ENDS,
)

_LLAMA_JSON = (
    rf'(?=\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*{_STRING}\s*,'
    r'\s*"(?:parameters|arguments)")'
)
_LLAMA = _family(
    _THINK,
    _calls(
        rf"(?:<\|python_tag\|>\s*|{_AT_START}|(?<=\}})\s*;\s*){_LLAMA_JSON}",
        _END_OF_JSON,
        opens=("<|python_tag|>",),
        opens_first=("{",),
    ),
    _calls(
        rf"(?:<\|python_(?:start|tag)\|>\s*|{_AT_START})(?=\[\s*[\w.-]+\()",
        r"<\|python_end\|>",
        ("<|python_start|>", "<|python_tag|>"),
        ("<|python_end|>",),
        ("[",),
        content="python-call-list",
    ),
    ends=("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|end_of_text|>"),
)

_TOOL_CALLS = ("[TOOL_CALLS]",)
_MISTRAL = _family(
    _THINK,
    _reasoning("[THINK]", "[/THINK]"),
    _calls(r"\[TOOL_CALLS\]\s*(?=\[\s*\{)", _END_OF_JSON, _TOOL_CALLS, _TOOL_CALLS),
    _calls(
        rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{{))",
        _END_OF_JSON,
        _TOOL_CALLS,
        _TOOL_CALLS,
    ),
    _markup(*_TOOL_CALLS, pattern=r"\[TOOL_CALLS\]\Z"),
    ends=("</s>",),
)

_CALL_BEGIN, _CALL_END, _SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
_DSML, _DSML_END = "<｜DSML｜", "</｜DSML｜"
_DEEPSEEK = _family(
    _THINK,
    _markup("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    _calls(
        rf"{_CALL_BEGIN}(?:function{_SEP}{_NAME}\s*```json|{_NAME}{_SEP}(?=\s*\{{))",
        _after_json(rf"(?:```\s*)?{_CALL_END}"),
        (_CALL_BEGIN,),
        (_CALL_END,),
    ),
    _markup(_DSML, _DSML_END, pattern=r"</?｜DSML｜(?:function_|tool_| )calls>"),
    _calls(
        rf'{_DSML} ?invoke name="{_NAME}"(?:>(?=\s*</?｜DSML｜)|(?=/>))',
        rf"\G/>|{_DSML_END} ?invoke>",
        (_DSML,),
        ("invoke>",),
        **_typed_tags(
            rf'{_DSML} ?parameter name="(?P<key>[^"]*)" string="(?P<type>\w+)">'
            rf"(?P<value>.*?){_DSML_END} ?parameter>",
            of_strings="true",
        ),
    ),
    ends=("<｜end▁of▁sentence｜>",),
)

_TURN, _HEADERS = r"(?:<\|start\|>assistant)?", ("<|start|>", "<|channel|>")
_GPT_OSS = _family(
    Region(
        Kind.REASONING,
        {"open_pattern": rf"{_TURN}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
        _HEADERS,
        ("<|end|>",),
    ),
    _markup(
        *_HEADERS,
        pattern=rf"{_TURN}<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>",
        needs_tools=False,
    ),
    _markup("<|end|>", needs_tools=False),
    _calls(
        rf"{_TURN}(?:<\|channel\|>\w+)? to=functions\.{_NAME}[\w <|>]{{0,60}}?<\|message\|>",
        _after_json(r"<\|(?:call|end)\|>"),
        _HEADERS,
        ("<|call|>", "<|end|>"),
        (" to=",),
    ),
    ends=("<|call|>", "<|return|>"),
)

_QUOTE = '<|"|>'
_GEMMA_4 = _family(
    _reasoning("<|channel>thought", "<channel|>"),
    _calls(
        rf"<\|tool_call>call:{_NAME}(?=\{{)",
        r'\G(?>(<\|"\|>).*?\1|(?!<\|"\|>).)*?\K<tool_call\|>',
        ("<|tool_call>",),
        ("<tool_call|>",),
        content_args={"unquoted_keys": True, "string_delims": [[_QUOTE, _QUOTE]]},
    ),
    ends=("<eos>", "<turn|>", "<|tool_response>"),
)

_GLM = _family(
    _THINK,
    _calls(
        rf"<tool_call>\s*{_NAME}(?=\s*(?:<arg_key>|</tool_call>))",
        r"\G(?><arg_value>.*?</arg_value>|(?!<arg_value>).)*?\K</tool_call>|</tool_call>\Z",
        ("<tool_call>",),
        ("</tool_call>",),
        **_tags(
            r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"
        ),
    ),
    ends=("<|endoftext|>", "<|user|>", "<|observation|>"),
)

_KIMI_K2 = _family(
    _reasoning("<think>", "</think>", "<|tool_calls_section_begin|>"),
    _markup("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    _calls(
        rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
        _after_json(r"<\|tool_call_end\|>"),
        ("<|tool_call_begin|>",),
        ("<|tool_call_end|>",),
    ),
    ends=("<|im_end|>",),
)

_KIMI_K3 = _family(
    _reasoning("<|open|>think<|sep|>", "<|close|>think<|sep|>", "<|open|>response<|sep|>"),
    _markup(
        "<|open|>response<|sep|>",
        "<|close|>response<|sep|>",
        "<|close|>message<|sep|>",
        needs_tools=False,
    ),
    _markup("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    _calls(
        rf'<\|open\|>call tool="{_NAME}" index="\d+"<\|sep\|>(?=<\|(?:open\|>argument|close\|>))',
        r"<\|close\|>call<\|sep\|>",
        ("<|open|>call ",),
        ("<|close|>call<|sep|>",),
        **_typed_tags(
            r'<\|open\|>argument key="(?P<key>[^"]*)" type="(?P<type>\w+)"<\|sep\|>(?P<value>.*?)'
            r"<\|close\|>argument<\|sep\|>(?=<\|open\|>argument |\Z)",
            of_strings="string",
        ),
    ),
    ends=("<|end_of_msg|>",),
)

FAMILIES = {
    "deepseek": _DEEPSEEK,
    "gemma4": _GEMMA_4,
    "glm": _GLM,
    "gpt-oss": _GPT_OSS,
    "hermes": _HERMES,
    "kimi-k2": _KIMI_K2,
    "kimi-k3": _KIMI_K3,
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen-xml": _QWEN_XML,
    "think": _family(_THINK),
}

# A chat template is of the first family all of whose signs it has.
_SIGNS = (
    ("gpt-oss", "<|channel|>", "<|message|>"),
    ("gemma4", "<|tool_call>"),
    ("glm", "<tool_call>", "<arg_key>"),
    ("qwen-xml", "<tool_call>", "<function=", "<parameter="),
    ("hermes", "<tool_call>", "arguments"),
    ("deepseek", _CALL_BEGIN),
    ("deepseek", "｜DSML｜"),
    ("kimi-k2", "<|tool_calls_section_begin|>"),
    ("kimi-k3", "<|open|>", "<|sep|>"),
    ("mistral", "[TOOL_CALLS]"),
    ("llama", "<|start_header_id|>", "ipython"),
    ("llama", "<|header_start|>", "ipython"),
    ("think", "</think>"),
    ("think", "<think>"),
)


def family_of(chat_template: str) -> str:
    """Returns the name of the family whose markers a chat template writes, or ""."""
    found = (name for name, *signs in _SIGNS if all(sign in chat_template for sign in signs))
    return next(found, "")
