"""Runs inside Triton. It stands in for a Qwen model that uses tools, and knows only its prompt.

Its facts are the JSON objects in the system's, the user's and the tools' messages. It calls each
tool of the prompt in turn, with the facts that the tool's parameters name, and then answers. Under
a guide it says the first of these things that the guide's schema allows, as a guided model must.
With the parameter `reasons`, it reasons first. A prompt with orders goes to `language_model.py`.
"""

import json
import re

import language_model

TYPES = {"object": dict, "array": list, "string": str, "integer": int}


def objects_in(tag, prompt):
    texts = re.findall(rf"<{tag}>\n(.*?)\n</{tag}>", prompt, re.DOTALL)
    return [json.loads(line) for text in texts for line in text.splitlines()]


def facts_in(prompt):
    turns = re.findall(
        r"<\|im_start\|>(?:system|user)\n(.*?)(?:# Tools|<\|im_end)", prompt, re.DOTALL
    )
    objects = re.findall(r"\{.*?}", re.sub(r"this schema: .*", "", "\n".join(turns)))
    return {key: value for each in objects for key, value in json.loads(each).items()}


def allows(schema, value, root):
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return allows(target, value, root)
    if "anyOf" in schema:
        return any(allows(each, value, root) for each in schema["anyOf"])
    if type(value) is not TYPES[schema["type"]] or value not in schema.get("enum", [value]):
        return False
    if type(value) is list:
        return all(allows(schema["items"], each, root) for each in value)
    return type(value) is not dict or (
        {*schema["required"]} <= value.keys() <= schema["properties"].keys()
        and all(allows(schema["properties"][key], value[key], root) for key in value)
    )


def reply_to(prompt, schema):
    facts = facts_in(prompt)
    made = objects_in("tool_call", prompt.partition("<|im_end|>")[2])
    wishes = []
    for tool in (each["function"] for each in objects_in("tools", prompt)):
        arguments = {name: facts.get(name) for name in tool["parameters"]["properties"]}
        if (call := {"name": tool["name"], "arguments": arguments}) not in made:
            if not schema:
                return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"
            wishes += [call, [{"name": tool["name"], "parameters": arguments}], arguments]
    if not schema:
        return f"It is {facts.get('degrees')} degrees."
    wishes.append({name: facts.get(name) for name in ("city", "degrees", "unit")})
    allowed = (wish for wish in wishes if allows(schema, wish, schema))
    return json.dumps(next(allowed, {"knows only": facts}), ensure_ascii=False)


class TritonPythonModel(language_model.TritonPythonModel):
    def tokens(self, orders, seen, most):
        if orders:
            return super().tokens(orders, seen, most)
        guide = json.loads(seen["sampling_parameters"]).get("structured_outputs", "{}")
        try:
            text = reply_to(seen["text_input"], json.loads(json.loads(guide).get("json", "{}")))
        except Exception as error:  # In this thread, an error would leave the caller waiting.
            text = f"I cannot read this: {error!r}"
        if "reasons" in self.settings:
            text = f"<think>\nOne step at a time.\n</think>\n\n{text}"
        return re.findall(".{1,5}", text, re.DOTALL)[:most]
