"""A custom MLServer runtime that says what it was given, and fails as its parameters ask."""

from mlserver import MLModel
from mlserver.codecs import StringCodec
from mlserver.errors import MLServerError
from mlserver.types import InferenceResponse, Parameters, ResponseOutput


class Mirror(MLModel):
    async def predict(self, payload):
        given = payload.parameters.model_dump()
        headers = given.pop("headers")
        if status := given.get("status"):
            raise MLServerError(f"{self.name} says no: {'é' * given.get('length', 1)}", status)
        own = {key: headers[key] for key in sorted(headers) if key.startswith(("x-", "mm-"))}
        seen = [own, sorted(given.items()), [each.model_dump() for each in payload.inputs]]
        outputs = [StringCodec.encode_output("seen", [repr(each) for each in seen])]
        if given.get("all_headers"):
            outputs = [StringCodec.encode_output("seen", [repr(headers)])]
        if given.get("not_text"):
            outputs = [ResponseOutput(name="seen", shape=[1], datatype="BYTES", data=[b"\xff"])]
        told = {"X-Score": "7", **({"triton-mesh-load": "99"} if given.get("all_headers") else {})}
        return InferenceResponse(
            model_name=self.name,
            model_version=self.version,
            outputs=outputs,
            parameters=Parameters(headers=told, ratio=0.5, tags=["a"], count=3),
        )
