"""Runs in a pod: callers.py HOST KIND=MODEL... Each kind calls its model without end, with the
stock clients and their retries off, and checks every answer. Port 8000 has the tally so far."""

import http.client
import http.server
import itertools
import json
import sys
import threading
import time
from collections import Counter

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from triton_mesh.commands.local import traffic

HOST, TOKENS, TIMEOUT_S = sys.argv[1], 8, 60


def unary(model):
    connection = traffic.client(f"{HOST}:8033")
    return lambda number: [traffic.ask(connection, model, number)]


def balanced(model):
    """As ModelMesh's clients call its headless Service."""
    options = [("grpc.enable_retries", 0), ("grpc.lb_policy_name", "round_robin")]
    connection = traffic.triton.InferenceServerClient(f"dns:///{HOST}:8033", channel_args=options)
    return lambda number: [traffic.ask(connection, model, number)]


def rest(model):
    connection = http.client.HTTPConnection(HOST, 8008, timeout=TIMEOUT_S)

    def call(number):
        tensor = {"name": "IN", "datatype": "INT64", "shape": [1], "data": [number]}
        reply = json.load(post(connection, f"{model}/infer", {"inputs": [tensor]}))
        outputs = {output["name"]: output["data"] for output in reply["outputs"]}
        assert outputs["OUT"] == [number]
        return outputs["WHO"]

    return call


def sklearn(model):
    """The model is `models.write_sklearn`'s, and answers with its label."""
    connection = traffic.client(f"{HOST}:8033")

    def call(number):
        tensor = traffic.triton.InferInput("x", [1, 1], "FP64")
        tensor.set_data_from_numpy(np.array([[number]], np.float64))
        reply = connection.infer(model, [tensor], client_timeout=TIMEOUT_S)
        return label_in(number, reply.as_numpy("predict").ravel())

    return call


def sklearn_rest(model):
    connection = http.client.HTTPConnection(HOST, 8008, timeout=TIMEOUT_S)

    def call(number):
        tensor = {"name": "x", "datatype": "FP64", "shape": [1, 1], "data": [number]}
        reply = json.load(post(connection, f"{model}/infer", {"inputs": [tensor]}))
        return label_in(number, reply["outputs"][0]["data"])

    return call


def label_in(number, predicted):
    same, version = map(round, predicted)
    assert same == number
    return [f"v{version}"]


def connect():
    options = [("grpc.enable_retries", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"{HOST}:8033", options)


def stream(model):
    channel = connect()
    return lambda _: generate(channel, model)


def generate(channel, model):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    request = pb.ModelInferRequest(
        model_name=model, raw_input_contents=[np.int64(TOKENS).tobytes()]
    )
    request.inputs.add(name="IN", datatype="INT64", shape=[1])
    request.parameters["pause_ms"].int64_param = 20
    request.parameters["async"].bool_param = True

    def tokens():
        for reply in stub.ModelStreamInfer(iter([request]), timeout=TIMEOUT_S):
            assert not reply.error_message, reply.error_message
            names = [output.name for output in reply.infer_response.outputs]
            raw = dict(zip(names, reply.infer_response.raw_output_contents, strict=True))
            yield np.frombuffer(raw["OUT"], np.int64)[0], raw["WHO"][4:].decode()

    return in_order(tokens())


def events(model):
    connection = http.client.HTTPConnection(HOST, 8008, timeout=TIMEOUT_S)

    def tokens():
        asked = {"IN": TOKENS, "pause_ms": 20, "async": True}
        for line in post(connection, f"{model}/generate_stream", asked):
            if line.strip():
                event = json.loads(line.removeprefix(b"data: "))
                yield event["OUT"], event["WHO"]

    return lambda _: in_order(tokens())


def post(connection, path, body):
    try:
        connection.request("POST", f"/v2/models/{path}", json.dumps(body))
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
    except BaseException:
        connection.close()
        raise
    return reply


def in_order(tokens):
    numbers, whos = zip(*tokens, strict=True)
    assert list(numbers) == list(range(TOKENS))
    return whos[:1]


def call_without_end(tally, call):
    for number in itertools.count():
        started = time.monotonic()
        try:
            tally["answers"].update(call(number))
        except Exception as error:
            tally["failures"].append(f"{time.strftime('%X')} {error!r}"[:500])
            time.sleep(0.2)
        tally["longest_s"] = max(tally["longest_s"], time.monotonic() - started)
        time.sleep(0.03)


class Report(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(TALLIES).encode())


TALLIES = {}
for argument in sys.argv[2:]:
    kind, model = argument.split("=")
    TALLIES[argument] = {"answers": Counter(), "failures": [], "longest_s": 0.0}
    for _ in range(2):
        arguments = TALLIES[argument], globals()[kind](model)
        threading.Thread(target=call_without_end, args=arguments, daemon=True).start()
http.server.HTTPServer(("", 8000), Report).serve_forever()
