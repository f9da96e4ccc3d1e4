"""Writes the models of `language_model.py`."""

import json
import shutil
from pathlib import Path

VLLM = (
    {
        "stream": "BOOL",
        "sampling_parameters": "STRING",
        "embedding_request": "STRING",
        "exclude_input_in_output": "BOOL",
        "return_finish_reason": "BOOL",
    },
    {"finish_reason": "STRING", "num_input_tokens": "UINT32", "num_output_tokens": "UINT32"},
    0,
)
TENSORRT_LLM = (
    {
        "stream": "BOOL",
        "max_tokens": "INT32",
        "stop_words": "STRING",
        "seed": "UINT64",
        "temperature": "FP32",
        "top_p": "FP32",
        "stop": "BOOL",
    },
    {},
    8,
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# It has the markers by which Qwen's is known, and reads tools, calls and reasoning.
HERMES = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }} "
    "{{ call.function.arguments | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "<assistant>{% if enable_thinking %}<think>{% endif %}"
)


def spelt(tokens, order="first"):
    """Returns the order to say these tokens, which may have any characters. The last one counts."""
    return f"[{order}={json.dumps(list(tokens)).encode().hex()}]"


def write(folder, engine=VLLM, label="v1", template=TEMPLATE, adapters=(), **parameters):
    inputs, outputs, batch = engine
    lines = [
        'backend: "python"',
        f"max_batch_size: {batch}",
        "model_transaction_policy { decoupled: true }",
        "instance_group [{ kind: KIND_CPU }]",
        *(_parameter(*pair) for pair in (parameters | {"label": label}).items()),
        _tensor("input", "text_input", "STRING"),
        *(_tensor("input", *pair, "optional: true") for pair in inputs.items()),
        *(_tensor("output", *pair) for pair in ({"text_output": "STRING"} | outputs).items()),
    ]
    (version := folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text("\n".join(lines))
    shutil.copy(Path(__file__).with_name("language_model.py"), version / "model.py")
    tokenizer = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (version / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    if adapters:
        (version / "multi_lora.json").write_text(json.dumps(dict.fromkeys(adapters, "/adapters")))
    return folder


def _parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def _tensor(side, name, datatype, more=""):
    dims = [-1] if name in ("stop_words", "image") else [1]
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}'
