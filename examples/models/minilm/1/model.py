"""Sentence embeddings from all-MiniLM-L6-v2, in Xenova's ONNX export (Apache-2.0)."""

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_truncation(256)
        self.tokenizer.enable_padding()
        self.session = onnxruntime.InferenceSession(
            hf_hub_download(MODEL, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
        )

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb.get_input_tensor_by_name(request, "TEXT").as_numpy()
        encodings = self.tokenizer.encode_batch([text.decode() for text in texts])
        ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.session.run(None, inputs)[0]
        pooled = (tokens * mask[..., None]).sum(axis=1)
        unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        return pb.InferenceResponse([pb.Tensor("EMBEDDING", unit.astype(np.float32))])
