"""Stream an answer with OpenAI's client: python examples/chat.py QUESTION [URL]"""

import sys

from openai import OpenAI

question, url = sys.argv[1], sys.argv[2] if sys.argv[2:] else "http://127.0.0.1:8008/v1"
client = OpenAI(base_url=url, api_key="unused", max_retries=0)
messages = [{"role": "user", "content": question}]
for chunk in client.chat.completions.create(
    model="smollm2", messages=messages, temperature=0, max_tokens=100, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
