"""An agent with one tool, on OpenAI's client: python examples/agent.py QUESTION [URL]"""

import sys

import openai
from pydantic import BaseModel


class Weather(BaseModel):
    """Get the weather in a city."""

    city: str
    country: str


def get_weather(place: Weather) -> str:
    return f"{place.city}: 14 °C, heavy rain"  # A real tool would look it up.


question, url = sys.argv[1], sys.argv[2] if sys.argv[2:] else "http://127.0.0.1:8008/v1"
client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
messages = [{"role": "user", "content": question}]

for _ in range(4):
    asked = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 100}
    with client.chat.completions.stream(model="granite", **asked) as stream:
        print("model:", end=" ", flush=True)  # The stream opens with the model's first token.
        for event in stream:
            if event.type == "content.delta":
                print(event.delta, end="", flush=True)
        message = stream.get_final_completion().choices[0].message
    print(*(f"{c.function.name}({c.function.arguments})" for c in message.tool_calls or ()))
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        print("tool: ", result := get_weather(call.function.parsed_arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
