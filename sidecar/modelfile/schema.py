"""Defines the fields of a model file, and converts them to a spec."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, model_validator

from mesh.spec import Admitted, Recipe, RetryPolicy, RolloutLimits, Spec, Strategy
from sidecar.base import units
from sidecar.modelfile.engine import read as read_engine
from sidecar.modelfile.mistakes import shown, suggestion

T = TypeVar("T")

DEFAULT = Spec("", Recipe(""))
NO_LIMITS = RolloutLimits()

_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:\.0*)?")


def scalar(parse: Callable[[str], T], example: str) -> PlainValidator:
    def validate(value: object) -> T:
        if not isinstance(value, str):
            raise ValueError(f"takes a single value. Write it like {example}.")
        return parse(value)

    return PlainValidator(validate)


def _whole(text: str, kind: str = "a whole number. Write it in digits, like 2") -> int:
    if match := _WHOLE.fullmatch(text.strip()):
        return int(match[1])
    raise ValueError(f"{shown(text)} is not {kind}.")


def _limit(text: str) -> int:
    if (number := _whole(text)) < 1:
        raise ValueError(f"{number} would allow no copy. Leave it out for no limit.")
    return number


def _gpus(text: str) -> int:
    return _whole(text, "a number of GPUs. Write it like 1; the mesh picks which")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{shown(text)} is not a number. Write it like 8 or 0.5.") from None


def _percent(text: str) -> int:
    if match := _WHOLE.fullmatch(text.strip().removesuffix("%").rstrip()):
        return int(match[1])
    raise ValueError(f"{shown(text)} is not a whole percentage. Write 10 for a tenth of requests.")


def _share(text: str) -> float:
    """Reads a percentage. One below 1 needs its % sign, as 0.05 could be meant as 5%."""
    with suppress(ValueError):
        if text.strip().endswith("%") or not 0 < float(text) < 1:
            return float(text.strip().removesuffix("%"))
    raise ValueError(f"{shown(text)} is not a percentage. Write it like 5% or 0.5%.")


def _truth(text: str) -> bool:
    if text.strip().lower() not in ("true", "false"):
        raise ValueError(f"{shown(text)} is neither true nor false. Write one of those.")
    return text.strip().lower() == "true"


def _strategy(text: str) -> Strategy:
    try:
        return Strategy(text.strip().lower())
    except ValueError:
        hint = "Did you mean replace?" if text.lower() == "recreate" else suggestion(text, Strategy)
        raise ValueError(f"{shown(text)} is not a strategy. {hint}") from None


def _copies(value: object) -> object:
    if not isinstance(value, str):
        return value
    kind = "a number of copies. Write it like 2 or {min: 1, max: 4}"
    if (number := _whole(value, kind)) < 0:
        raise ValueError(f"{shown(value)} is not {kind}.")
    if number == 0:
        raise ValueError("0 would never serve. To load it on demand, write copies: {min: 0}.")
    return {"min": value, "max": value}


def _helpers(value: object) -> object:
    if isinstance(value, dict) or (isinstance(value, str) and "," in value):
        raise ValueError("takes a list of names. Write it like [tokenizer, ranker].")
    return [value] if isinstance(value, str) else value


def _one_or_many(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("takes a list, as `triton-mesh export` writes it.")
    return [value] if isinstance(value, str) else value


def _labels(value: object) -> tuple[str, ...]:
    """Reads labels as a mapping, or as key=value in the way of `--label`."""
    if isinstance(value, dict):
        for key, text in value.items():
            if not isinstance(text, str) or "=" in key:
                raise ValueError(f"{shown(key)} needs one value. Write it like {{gpu: a100}}.")
        return tuple(sorted(f"{key}={text}" for key, text in value.items()))
    labels = value if isinstance(value, list) else [value]
    if not all(isinstance(label, str) and label.count("=") == 1 for label in labels):
        raise ValueError("takes keys with values. Write it like {gpu: a100}.")
    return tuple(sorted(map(str, labels)))


Text = Annotated[str, scalar(str, "sentiment")]
Whole = Annotated[int, scalar(_whole, "2")]
Size = Annotated[int, scalar(units.parse_size, "512Mi")]
Number = Annotated[float, scalar(_number, "8")]
Truth = Annotated[bool, scalar(_truth, "true")]
Labels = Annotated[tuple[str, ...], PlainValidator(_labels)]
Duration = Annotated[float, scalar(units.parse_duration, "90s")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _leave_out_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError(f"takes fields. Give any of {', '.join(cls.model_fields)} under it.")
        return {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}


class Copies(Section):
    min: Whole = DEFAULT.min_copies
    max: Annotated[int, scalar(_limit, "4")] = DEFAULT.max_copies
    concurrency: Number = DEFAULT.concurrency


class Retry(Section):
    attempts: Whole = DEFAULT.retry.attempts
    backoff: Duration | None = None
    max_backoff: Duration | None = None

    def policy(self) -> RetryPolicy:
        """Fills in the missing wait with a default that does not contradict the written one."""
        first_s, most_s = self.backoff, self.max_backoff
        if most_s is None:
            most_s = max(DEFAULT.retry.max_backoff_s, first_s or 0.0)
        if first_s is None:
            first_s = min(DEFAULT.retry.backoff_s, most_s) or DEFAULT.retry.backoff_s
        return RetryPolicy(self.attempts, first_s, most_s)


class Rollout(Section):
    strategy: Annotated[Strategy, scalar(_strategy, "surge")] = DEFAULT.strategy
    canary: Annotated[int, scalar(_percent, "10")] = DEFAULT.canary_percent
    shadow: Annotated[int, scalar(_percent, "10")] = DEFAULT.shadow_percent
    max_errors: Annotated[float, scalar(_share, "5%")] = NO_LIMITS.error_percent
    max_latency: Duration = NO_LIMITS.latency_s
    min_requests: Whole = NO_LIMITS.min_requests
    under_way: Annotated[str, scalar(str, "s3://models/sentiment-2")] = ""
    rejected: Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)] = ()

    def limits(self) -> RolloutLimits | None:
        limits = RolloutLimits(self.max_errors, self.max_latency, self.min_requests)
        return None if limits == NO_LIMITS else limits


class Admission(Section):
    digest: Text = ""
    commit: Text = ""
    loaded: Truth = False


class Model(Section):
    # A missing name or source is left to the rules, so that it hides no other mistake.
    name: Text = ""
    source: Annotated[str, scalar(str, "s3://models/sentiment")] = ""
    storage_key: Text = ""
    owner: Text = ""
    memory: Size = DEFAULT.memory_bytes
    max_memory: Size = DEFAULT.max_memory_bytes
    gpu_memory: Size = DEFAULT.gpu_memory_bytes
    copies: Annotated[Copies, BeforeValidator(_copies)] = Copies()
    node_labels: Labels = ()
    helpers: Annotated[tuple[Text, ...], BeforeValidator(_helpers)] = ()
    retry: Retry = Retry()
    rollout: Rollout = Rollout()
    unloaded: Truth = False
    priority: Whole = DEFAULT.priority
    gpus: Annotated[int | None, scalar(_gpus, "1")] = None
    schema_path: Annotated[str, scalar(str, "s3://models/schema.json")] = ""
    chat_template: Annotated[str, scalar(str, "chatml.jinja")] = ""
    response_template: Annotated[str, scalar(str, "hermes")] = ""
    format: Annotated[str, scalar(lambda text: text.strip().lower(), "onnx")] = ""
    engine: Annotated[str, PlainValidator(read_engine)] = ""
    labels: Labels = ()
    log_payloads: Annotated[float, scalar(_share, "10%")] = DEFAULT.payload_percent
    admitted: Admission | None = None

    def spec(self) -> Spec:
        return Spec(
            name=self.name,
            recipe=Recipe(
                self.source,
                self.storage_key,
                self.helpers,
                gpus=self.gpus,
                schema=self.schema_path,
                chat_template=self.chat_template,
                response_template=self.response_template,
                format=self.format,
                engine=self.engine,
            ),
            memory_bytes=self.memory,
            max_memory_bytes=self.max_memory,
            gpu_memory_bytes=self.gpu_memory,
            min_copies=self.copies.min,
            max_copies=self.copies.max,
            concurrency=self.copies.concurrency,
            node_labels=self.node_labels,
            retry=self.retry.policy(),
            strategy=self.rollout.strategy,
            canary_percent=self.rollout.canary,
            owner=self.owner,
            unloaded=self.unloaded,
            priority=self.priority,
            labels=self.labels,
            payload_percent=self.log_payloads,
            shadow_percent=self.rollout.shadow,
            limits=self.rollout.limits(),
            under_way=self.rollout.under_way,
            rejected=self.rollout.rejected,
            admitted=Admitted(**self.admitted.model_dump()) if self.admitted else None,
        )


SECTIONS: dict[str, type[Section]] = {
    "copies": Copies,
    "retry": Retry,
    "rollout": Rollout,
    "admitted": Admission,
}
