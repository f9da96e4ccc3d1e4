"""Checks a spec, whether it came from a file or over the admin API."""

import math
import re
from collections.abc import Iterator

from mesh.rejections import REMEMBERED
from mesh.sources import located
from mesh.spec import BACKEND_OF_FORMAT, WORKER_FORMATS, Recipe, RetryPolicy, Spec
from mesh.tally import BOUNDS_S
from mesh.traffic.replies.families import FAMILIES
from sidecar.base import units
from sidecar.modelfile import engine
from sidecar.modelfile.mistakes import Field, Flaw, dotted, shown, suggestion

FORMATS = (*BACKEND_OF_FORMAT, *WORKER_FORMATS)
MAX_NAME_LENGTH = 128
MAX_COUNT = 1_000_000
MAX_PRIORITY = 10**9
_MAX_GPUS = 64
_MAX_LABELS, _MAX_LABEL_LENGTH = 64, 320
MAX_BACKOFF_S = 365 * 86400.0

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_COPY_ENDING = re.compile(r"__[0-9a-f]{8}\Z")
_FINGERPRINT = re.compile(r"[0-9a-f]{16}")
_LABEL = re.compile(r"[^\s=]+=.*")


def check(spec: Spec) -> None:
    """Raises `ValueError`, naming each field as a model file does, unless the spec is valid."""
    if found := [f"{dotted(field)}: {message}" for field, message in flaws(spec)]:
        raise ValueError("\n".join(found))


def flaws(spec: Spec) -> Iterator[Flaw]:
    yield from _name(("name",), spec.name)
    yield from _sources(spec.recipe)
    yield from _template_file("chat_template", spec.recipe.chat_template, "chatml.jinja")
    yield from _response_template(spec.recipe)
    yield from _format(spec.recipe.format)
    yield from engine.flaws(spec.recipe)
    yield from _helpers(spec.recipe.helpers)
    yield from within(("memory",), spec.memory_bytes, 0, units.MAX_SIZE_BYTES)
    yield from within(("gpu_memory",), spec.gpu_memory_bytes, 0, units.MAX_SIZE_BYTES)
    yield from _max_memory(spec)
    yield from _gpus(spec)
    yield from _copies(spec)
    yield from within(("priority",), spec.priority, -MAX_PRIORITY, MAX_PRIORITY)
    yield from label_flaws("node_labels", spec.node_labels)
    yield from label_flaws("labels", spec.labels)
    yield from _selectable(spec.labels)
    yield from _retry(spec.retry)
    yield from _rollout(spec)
    if not 0 <= spec.payload_percent <= 100:
        yield Flaw(("log_payloads",), "is out of range. Use 0% to 100%.")
    if not spec.owner.isprintable() or len(spec.owner) > MAX_NAME_LENGTH:
        yield Flaw(
            ("owner",),
            f"{shown(spec.owner)} cannot be an owner. "
            f"Use one line of at most {MAX_NAME_LENGTH} characters.",
        )


def _name(field: Field, name: str) -> Iterator[Flaw]:
    if not name:
        yield Flaw(field, "is empty. Give a name such as sentiment.")
    elif len(name) > MAX_NAME_LENGTH:
        yield Flaw(field, f"has {len(name)} characters. Keep it to {MAX_NAME_LENGTH}.")
    elif not NAME.fullmatch(name):
        fixed = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("_.-")
        example = f", as in {fixed}" if fixed and "://" not in name else ""
        yield Flaw(
            field,
            f"{shown(name)} cannot be a model's name. Start with a letter or digit, and use only "
            f"A-Z, a-z, 0-9, '_', '.' and '-'{example}.",
        )
    elif _COPY_ENDING.search(name):
        yield Flaw(
            field,
            f"{shown(name)} ends in __ and 8 hex digits, as the names of loaded copies do. "
            "Use another ending.",
        )


def _sources(recipe: Recipe) -> Iterator[Flaw]:
    if not recipe.source:
        yield Flaw(("source",), "is empty. Give the path or URL of the model's folder.")
    # The key is first tried with a source that is sound, to tell which of the two is at fault.
    tries = {
        "storage_key": "s3://bucket/model",
        "source": recipe.source,
        "schema_path": recipe.schema,
    }
    for field, source in tries.items():
        try:
            if source:
                located(source, recipe.storage_key)
        except ValueError as error:
            yield Flaw((field,), str(error))
            if field == "storage_key":
                return


def _template_file(field: str, path: str, example: str) -> Iterator[Flaw]:
    if "{{" in path or "{%" in path or not path.isprintable() or len(path) > 1024:
        yield Flaw((field,), "takes a file's name. Put the template in the model's folder.")
    elif path and {"", ".", ".."} & set(path.split("/")):
        yield Flaw(
            (field,),
            f"{shown(path)} is not a path from the model's folder. Write it like 1/{example}.",
        )


def _response_template(recipe: Recipe) -> Iterator[Flaw]:
    if recipe.response_file:
        yield from _template_file("response_template", recipe.response_file, "response.json")
    elif (name := recipe.response_template) and name not in FAMILIES:
        yield Flaw(
            ("response_template",),
            f"{shown(name)} is neither a known family nor the name of a .json file. "
            f"The families are {', '.join(FAMILIES)}.",
        )


def _format(name: str) -> Iterator[Flaw]:
    if name and name not in FORMATS:
        hint = suggestion(name, FORMATS)
        yield Flaw(("format",), f"{shown(name)} is not a format that the mesh serves. {hint}")


def _helpers(helpers: tuple[str, ...]) -> Iterator[Flaw]:
    seen = set()
    for index, helper in enumerate(helpers):
        if helper in seen:
            yield Flaw(("helpers", index), f"{shown(helper)} is listed twice. Keep one.")
        else:
            yield from _name(("helpers", index), helper)
        seen.add(helper)


def _max_memory(spec: Spec) -> Iterator[Flaw]:
    yield from within(("max_memory",), spec.max_memory_bytes, 0, units.MAX_SIZE_BYTES)
    if 0 < spec.max_memory_bytes < spec.memory_bytes:
        most, usual = map(units.format_size, (spec.max_memory_bytes, spec.memory_bytes))
        yield Flaw(
            ("max_memory",),
            f"{most} is below memory, which is {usual}. Both are for one instance. "
            "Raise it, or lower memory.",
        )


def _gpus(spec: Spec) -> Iterator[Flaw]:
    yield from within(("gpus",), spec.recipe.gpus or 0, 0, _MAX_GPUS)
    if spec.recipe.gpus == 0 and spec.gpu_memory_bytes:
        yield Flaw(("gpus",), "0 says that it needs no GPU, but gpu_memory is set. Remove one.")


def _copies(spec: Spec) -> Iterator[Flaw]:
    yield from within(("copies", "min"), spec.min_copies, 0, MAX_COUNT)
    if 0 < spec.max_copies < spec.min_copies:
        yield Flaw(
            ("copies", "max"),
            f"{spec.max_copies} is below the minimum of {spec.min_copies}. "
            "Raise it, or leave it out for no limit.",
        )
    else:
        yield from within(("copies", "max"), spec.max_copies, 0, MAX_COUNT)
    if spec.concurrency and not 0.001 <= spec.concurrency < math.inf:
        yield Flaw(
            ("copies", "concurrency"),
            f"{spec.concurrency:g} is out of range. Give the requests that one copy should carry "
            "at a time, such as 8 or 0.5.",
        )


def label_flaws(field: str, labels: tuple[str, ...]) -> Iterator[Flaw]:
    seen = set()
    for label in labels:
        key = label.partition("=")[0]
        if not _LABEL.fullmatch(label) or not label.isprintable():
            yield Flaw(
                (field, key),
                f"{shown(label)} is not a label. Give a key without spaces and a one-line value.",
            )
        elif key in seen:
            yield Flaw((field, key), "given twice, but a label has one value. Keep one.")
        seen.add(key)
    if list(labels) != sorted(labels):
        yield Flaw((field,), "not in order. Sort them as key=value text.")


def _selectable(labels: tuple[str, ...]) -> Iterator[Flaw]:
    if len(labels) > _MAX_LABELS:
        yield Flaw(("labels",), f"has {len(labels)} labels. Keep it to {_MAX_LABELS}.")
    for label in labels[:_MAX_LABELS]:
        key = label.partition("=")[0]
        if "," in label or "!" in key or len(label) > _MAX_LABEL_LENGTH:
            rule = f"Use no comma, no ! in the key, and at most {_MAX_LABEL_LENGTH} characters."
            yield Flaw(("labels", key[:60]), f"{shown(label)} could not be selected. {rule}")


def _rollout(spec: Spec) -> Iterator[Flaw]:
    yield from within(("rollout", "canary"), spec.canary_percent, 0, 100)
    yield from within(("rollout", "shadow"), spec.shadow_percent, 0, 100)
    if spec.canary_percent and spec.shadow_percent:
        yield Flaw(("rollout", "shadow"), "a shadow takes no callers, and a canary does. Keep one.")
    if len(spec.rejected) > REMEMBERED or not all(map(_FINGERPRINT.fullmatch, spec.rejected)):
        yield Flaw(("rollout", "rejected"), "is not as `triton-mesh export` wrote it. Remove it.")
    if spec.admitted and len(spec.admitted.digest + spec.admitted.commit) > 256:
        yield Flaw(("admitted",), "is not as `triton-mesh export` wrote it. Remove it.")
    if (limits := spec.limits) is None:
        return
    if not 0 <= limits.error_percent <= 100:
        yield Flaw(("rollout", "max_errors"), "is out of range. Use 0% to 100%.")
    if not 0 <= limits.latency_s <= BOUNDS_S[-1]:
        yield Flaw(("rollout", "max_latency"), f"is out of range. Use up to {BOUNDS_S[-1]:g}s.")
    yield from within(("rollout", "min_requests"), limits.min_requests, 1, MAX_COUNT)


def _retry(retry: RetryPolicy) -> Iterator[Flaw]:
    yield from within(("retry", "attempts"), retry.attempts, 1, MAX_COUNT)
    waits = {"backoff": retry.backoff_s, "max_backoff": retry.max_backoff_s}
    wrong = [key for key, wait_s in waits.items() if not 0 < wait_s <= MAX_BACKOFF_S]
    for key in wrong:
        yield Flaw(("retry", key), f"{waits[key]:g}s is out of range. Use above 0s, up to 365d.")
    if not wrong and retry.max_backoff_s < retry.backoff_s:
        yield Flaw(
            ("retry", "max_backoff"),
            f"{units.format_duration(retry.max_backoff_s)} is below the first backoff of "
            f"{units.format_duration(retry.backoff_s)}. Raise it, or lower retry.backoff.",
        )


def within(field: Field, number: int, least: int, most: int) -> Iterator[Flaw]:
    if not least <= number <= most:
        yield Flaw(field, f"{number} is out of range. Use a number from {least} to {most}.")
