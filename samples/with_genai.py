"""python with_genai.py BUNDLE TEXT, for a folder from `mobe-export package --for edge`"""

import sys

import onnxruntime_genai as genai

model = genai.Model(sys.argv[1])
tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
prompt = tokenizer.encode(sys.argv[2])
settings.set_search_options(max_length=len(prompt) + 16, do_sample=False)
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
tokens = generator.get_sequence(0)
print(tokens.tolist())
print(tokenizer.decode(tokens))
