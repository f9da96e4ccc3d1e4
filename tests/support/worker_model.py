"""A custom MLServer runtime that echoes as `traffic.ask` expects, and misbehaves when told to.

Its settings name a folder of controls. A file there called `load` or `predict` holds that step
until the file is gone, and `crash-in-load` or `crash-in-predict` kills the worker.
"""

import os
import signal
import time
from pathlib import Path

import numpy as np
from greeting import WHO
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse


class Echo(MLModel):
    async def load(self):
        self._pass("load")
        print(f"{WHO} has loaded as {self.name}")
        return True

    async def predict(self, payload):
        from late.words import WHO as LATE

        self._pass("predict")
        number = NumpyCodec.decode_input(payload.inputs[0])
        if number[0] < 0:
            raise ValueError("a negative number")
        echoed = NumpyCodec.encode_output("OUT", np.array(number))
        echoed.shape = [1]
        who = StringCodec.encode_output("WHO", [WHO if WHO == LATE else f"{WHO} with {LATE}"])
        who.shape = [1]
        return InferenceResponse(model_name=self.name, outputs=[echoed, who])

    def _pass(self, step):
        controls = Path(self.settings.parameters.extra["controls"])
        (controls / f"entered-{step}").touch()
        if (controls / f"crash-in-{step}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while (controls / step).exists():
            time.sleep(0.01)  # It blocks, as a real model's work does.
