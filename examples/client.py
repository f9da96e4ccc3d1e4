"""Ask the mesh how alike some sentences are: python examples/client.py [HOST:PORT]"""

import sys

import numpy as np
import tritonclient.grpc as triton

texts = ["The server is restarting.", "The machine is being rebooted.", "I like pancakes."]
tensor = triton.InferInput("TEXT", [len(texts)], "BYTES")
tensor.set_data_from_numpy(np.array(texts, dtype=object))

client = triton.InferenceServerClient(sys.argv[1] if sys.argv[1:] else "127.0.0.1:8033")
vectors = client.infer("minilm", [tensor]).as_numpy("EMBEDDING")
for text, likeness in zip(texts, vectors @ vectors[0], strict=True):
    print(f"{likeness:5.2f}  {text}")
