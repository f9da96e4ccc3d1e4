"""The recorded outputs of `canitoolcall`, read as a sidecar reads them."""

import json
from importlib.resources import files

import pytest

from mesh.traffic.replies import parser
from mesh.traffic.replies.families import FAMILIES
from mesh.traffic.replies.reader import Reading
from tests.support.replies import read

FAMILY_NAMES = {"qwen3-hermes": "hermes", "qwen3-xml": "qwen-xml", "kimi": "kimi-k2"}
# The outputs that are not read as the recording expects, each with the reason.
_CUT_OFF = "A call that is cut off comes back as text, and the recording expects it dropped."
_SPACES = "The parser cannot read a key that has spaces and no quotes. The call comes back as text."
DIFFERENT = {
    "deepseek/v32-truncated-second-parallel-call": _CUT_OFF,
    "deepseek/v4-truncated-second-parallel-call": _CUT_OFF,
    "deepseek/v41-truncated-second-parallel-call": _CUT_OFF,
    "gemma4/truncated-second-parallel-call": _CUT_OFF,
    "gpt-oss/harmony-truncated-in-header": _CUT_OFF,
    "qwen3-hermes/truncated-second-parallel-call": _CUT_OFF,
    "qwen3-xml/q38-truncated-at-tool-call-open": _CUT_OFF,
    "gpt-oss/llamacpp-builtin-python-recipient": "A call of a built-in tool comes back as text.",
    "kimi/k2i-vllm-noise-between-markers": "The words between two markers come back as text.",
    "gemma4/bug-ollama-18390-key-with-spaces": _SPACES,
    "gemma4/edge-values-key-with-space": _SPACES,
}


def recordings():
    for folder in sorted((files("canitoolcall") / "_data/fixtures").glob("*/")):
        about = json.loads((folder / "family.json").read_text())
        models = {model["repo"]: model for model in about["reference_models"]}
        for path in sorted(folder.glob("*.jsonl")):
            for each in map(json.loads, path.read_text().splitlines()):
                usual = models[each["models"][0]].get("default_generation_prompt")
                yield {"generation_prompt": usual or ""} | each


RECORDINGS = {each["id"]: each for each in recordings()}


def reading_of(recording):
    name = "kimi-k3" if "x-kimi-k3" in recording["tags"] else recording["family"]
    family = FAMILIES[FAMILY_NAMES.get(name, name)]
    return Reading(family, recording["tools"], family.opened_by(recording["generation_prompt"]))


def is_as_expected(recording, reply):
    """The recordings' own policy, `soft-v1`, ignores white space around text and reasoning."""
    if not (expected := recording.get("expected")):
        return not reply.calls and "no_tool_calls" in recording["expected_error"]["accept"]
    calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
    texts = [(expected[key] or "").strip() for key in ("reasoning_content", "content")]
    return [reply.reasoning.strip(), reply.text.strip(), reply.calls] == [*texts, calls]


def remembering():
    """Many cuts of one output lead to the same jobs, and a job's outcome depends only on itself."""
    known = {}

    def parse(job):
        if (key := (job.region, job.before, job.text, job.is_last)) not in known:
            known[key] = parser.parse(job)
        return known[key]

    return parse


def test_only_the_listed_outputs_differ():
    replies = {
        key: read(reading_of(each), [each["raw_output"]]) for key, each in RECORDINGS.items()
    }
    different = {key for key, each in RECORDINGS.items() if not is_as_expected(each, replies[key])}
    assert different == DIFFERENT.keys()
    assert len(RECORDINGS) == 469


@pytest.mark.parametrize("family", sorted({each["family"] for each in RECORDINGS.values()}))
def test_a_cut_at_any_position_changes_nothing(family):
    for key, each in RECORDINGS.items():
        if each["family"] == family:
            reading, output = reading_of(each), each["raw_output"]
            whole, parse = read(reading, [output]), remembering()
            assert read(reading, output) == whole, f"{key}, by the character"
            for at in range(1, len(output)):
                assert read(reading, [output[:at], output[at:]], parse) == whole, (
                    f"{key}, cut at {at}"
                )
