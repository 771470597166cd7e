"""python python_api.py MODEL.onnx"""

import sys

import mobe_runtime

model = mobe_runtime.load(sys.argv[1])
for piece in model.stream("Name a river.", max_new_tokens=24, temperature=0):
    print(piece, end="", flush=True)
print()

questions = ["Name a city.", "What is six times seven?"]
for answer in model.complete(questions, max_new_tokens=24, temperature=0, logprobs=0):
    print(repr(answer.text), sum(each.logprob for each in answer.logprobs), answer.finish_reason)
