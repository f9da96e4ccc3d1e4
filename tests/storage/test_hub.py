"""`hf://`, against the Hugging Face hub."""

import re
from dataclasses import replace

from mesh.spec import Recipe
from tests.storage.kit import Node, content, refusal

MINILM = "hf://Xenova/all-MiniLM-L6-v2"


async def test_a_repository_arrives_pinned_to_its_commit_and_needs_no_config(node):
    revision = await node.inspect(MINILM)
    (part,) = revision.parts
    assert part.backend == "onnxruntime" and re.fullmatch("[0-9a-f]{40}", part.commit)
    assert (await node.inspect(f"{MINILM}@{part.commit}/onnx")).digest == revision.digest

    moved = replace(revision, recipe=Recipe(f"{MINILM}@a-branch-that-has-gone"))
    files = content(await node.fetch(moved))
    assert {name: len(data) for name, data in files.items()} == {"m/1/model.onnx": part.size_bytes}


async def test_a_missing_folder_and_a_fenced_organisation_are_named(node, tmp_path):
    assert f"nothing at {MINILM}/nowhere" in await refusal(node.inspect(f"{MINILM}/nowhere"))
    assert "--allow-source" in await refusal(Node(tmp_path, allowed=["hf://Other"]).inspect(MINILM))
