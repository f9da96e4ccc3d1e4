"""The models that both sides serve. One program is behind them all; their configs differ."""

import shutil
from pathlib import Path

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DATATYPES = ["BOOL", *INTEGERS, "FP16", "BF16", "FP32", "FP64", "BYTES"]


def _tensor(side, datatype, dims, more=""):
    kind = "STRING" if datatype == "BYTES" else datatype
    return f'{side} {{ name: "{datatype}" data_type: TYPE_{kind} dims: {dims} {more} }}\n'


_SEEN = 'output { name: "SEEN" data_type: TYPE_STRING dims: [1] }\n'
# An input and an output for each datatype, named after it.
_MIRROR = _SEEN + "".join(
    _tensor("input", datatype, [-1, -1], "optional: true") + _tensor("output", datatype, [-1, -1])
    for datatype in DATATYPES
)
CONFIGS = {
    "mirror": _MIRROR,
    "replies": _MIRROR + "model_transaction_policy { decoupled: true }\n",
    "scores": "max_batch_size: 4\n"
    + _tensor("input", "FP32", [3])
    + _tensor("output", "FP32", [3], 'label_filename: "labels.txt"')
    + """
        version_policy { specific { versions: [1, 2] } }
        parameters { key: "threshold" value { string_value: "0.5" } }
        dynamic_batching {
          max_queue_delay_microseconds: 100
          default_queue_policy {
            allow_timeout_override: true
            default_timeout_microseconds: 60000000
          }
          priority_levels: 2
          default_priority_level: 2
          priority_queue_policy { key: 1 value { default_timeout_microseconds: 60000000 } }
        }
    """,
    "steps": _tensor("input", "INT32", [1])
    + _tensor("output", "INT32", [1])
    + _SEEN
    + "sequence_batching { max_sequence_idle_microseconds: 5000000 oldest {"
    + " max_candidate_sequences: 8 } }\n",
}


def write(repository):
    for name, config in CONFIGS.items():
        folder = repository / name
        for version in ("1", "2") if name == "scores" else ("1",):
            (folder / version).mkdir(parents=True)
            shutil.copy(Path(__file__).with_name("mirror_model.py"), folder / version / "model.py")
        (folder / "config.pbtxt").write_text(f'name: "{name}"\nbackend: "python"\n{config}')
    (repository / "scores" / "labels.txt").write_text("cat\ndog\nbird\n")
