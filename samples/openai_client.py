"""python openai_client.py http://127.0.0.1:8000/v1, beside `mobe-export serve`"""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key=os.environ.get("MOBE_API_KEY", "none"))
chunks = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Name a river."}],
    max_tokens=24,
    temperature=0,
    stream=True,
)
for chunk in chunks:
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
