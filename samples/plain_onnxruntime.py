"""python plain_onnxruntime.py MODEL.onnx TEXT [libmobe_ops.so]

It uses no code of ours. Without the library the model runs too, more slowly.
"""

import json
import sys

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

path, text, *libraries = sys.argv[1:]
options = onnxruntime.SessionOptions()
for library in libraries:
    options.register_custom_ops_library(library)
session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
tokenizer = Tokenizer.from_str(json.loads(metadata["mobe.tokenizer"]))

types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
cache = {
    each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), types[each.type])
    for each in session.get_inputs()
    if each.name.startswith("past_key_values.")
}
outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
tokens, known = tokenizer.encode(text).ids, 0
for _ in range(16):
    inputs = {
        "input_ids": np.array([tokens[known:]]),
        "position_ids": np.arange(known, len(tokens))[None],
        "attention_mask": np.ones((1, len(tokens)), np.int64),
    }
    logits, *presents = session.run(outputs, inputs | cache)
    cache, known = dict(zip(cache, presents, strict=True)), len(tokens)
    tokens.append(int(logits[0, -1].argmax()))
    if tokens[-1] in json.loads(metadata["mobe.stop_tokens"]):
        break
print(tokenizer.decode(tokens))
