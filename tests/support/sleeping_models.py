"""Writes the models of `sleeping_model.py`, and their requests."""

import shutil
from pathlib import Path

from tritonclient.grpc import service_pb2 as pb

from tests.support import stateful

_CONFIG = """backend: "python"
instance_group [{ kind: KIND_CPU }]
input [
  { name: "text_input", data_type: TYPE_STRING, dims: [1] },
  { name: "stop", data_type: TYPE_BOOL, dims: [1], optional: true }
]
output [{ name: "text_output", data_type: TYPE_STRING, dims: [1] }]
max_batch_size: %d
parameters { key: "seats" value { string_value: "%d" } }
model_transaction_policy { decoupled: %s }
"""


def spec(folder, name, config="", batch=1, seats=0):
    (version := folder / name / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("sleeping_model.py"), version / "model.py")
    (folder / name / "config.pbtxt").write_text(_CONFIG % (batch, seats, bool(seats)) + config)
    return stateful.spec(name, folder / name)


def request(model, request_id="", text=b"ask", stop=False, **parameters):
    message = pb.ModelInferRequest(model_name=model, id=request_id)
    message.parameters.MergeFrom(stateful.request(model, 0, **parameters).parameters)
    message.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1])
    message.raw_input_contents.append(len(text).to_bytes(4, "little") + text)
    if stop:
        message.inputs.add(name="stop", datatype="BOOL", shape=[1, 1])
        message.raw_input_contents.append(b"\1")
    return message
