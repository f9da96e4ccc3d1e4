"""One agent, written for each library as its manual shows. It runs in their own environment.

The agent looks up where a person lives, then the weather there, and returns a `Report`. Each line
of standard input is a JSON list of a program's name, the base URL and the model. Each gets a line
of JSON on standard output: the `report` and the `calls` that were made, or else the `error`.
"""

import asyncio
import json
import sys
import traceback
from functools import partial

import agents
import litellm
import openai
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

KEY = "unused"
INSTRUCTIONS = 'Use your tools. {"unit": "Réaumur"}'
QUESTION = 'How warm is it where she lives? {"person": "Ada"}'
MESSAGES = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
TURNS = range(4)
calls = []


class Report(BaseModel):
    city: str
    degrees: int
    unit: str


class Person(BaseModel):
    person: str


class City(BaseModel):
    city: str


def find_city(person: str) -> str:
    """Finds where a person lives."""
    calls.append(["find_city", person])
    return json.dumps({"city": "Zürich"})


def get_weather(city: str) -> str:
    """Finds how warm a city is."""
    calls.append(["get_weather", city])
    return json.dumps({"degrees": 17})


FUNCTIONS = {"find_city": find_city, "get_weather": get_weather}
TOOLS = [
    openai.pydantic_function_tool(Person, name="find_city"),
    openai.pydantic_function_tool(City, name="get_weather"),
]
FLAT_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]
SCHEMA = {"name": "Report", "schema": Report.model_json_schema()}


def result_of(call):
    return FUNCTIONS[call.name](**json.loads(call.arguments))


def at_the_end(ask, **fields):
    """Adds fields to the last turn only. The calls before it are in the model's own format."""
    return lambda **given: ask(**given, **(fields if len(calls) == len(FUNCTIONS) else {}))


def chat_loop(ask):
    """Returns the last message. The others go back as they came."""
    messages = list(MESSAGES)
    for _ in TURNS:
        [choice] = ask(messages=messages, tools=TOOLS).choices
        assert choice.finish_reason == ("tool_calls" if choice.message.tool_calls else "stop")
        if not choice.message.tool_calls:
            return choice.message
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = result_of(call.function)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError("The model goes on calling tools.")


def responses_loop(ask):
    items = [{"role": "user", "content": QUESTION}]
    for _ in TURNS:
        response = ask(instructions=INSTRUCTIONS, input=items, tools=FLAT_TOOLS)
        if not (asked := [item for item in response.output if item.type == "function_call"]):
            return response
        items += response.output
        for call in asked:
            result = {"call_id": call.call_id, "output": result_of(call)}
            items.append({"type": "function_call_output", **result})
    raise AssertionError("The model goes on calling tools.")


def openai_chat(url, model, way):
    api = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0).chat.completions
    if way == "create":
        form = {"type": "json_schema", "json_schema": SCHEMA}
        last = chat_loop(at_the_end(partial(api.create, model=model), response_format=form))
        return Report.model_validate_json(last.content)

    def stream(**fields):
        with api.stream(**fields) as events:
            return events.get_final_completion()

    ask = api.parse if way == "parse" else stream
    return chat_loop(partial(ask, model=model, response_format=Report)).parsed


def openai_responses(url, model, way):
    api = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0).responses
    if way == "create":
        text = {"format": {"type": "json_schema", **SCHEMA}}
        last = responses_loop(at_the_end(partial(api.create, model=model), text=text))
        return Report.model_validate_json(last.output_text)

    def stream(**fields):
        with api.stream(**fields) as events:
            return events.get_final_response()

    ask = api.parse if way == "parse" else stream
    return responses_loop(partial(ask, model=model, text_format=Report)).output_parsed


def agents_sdk(url, model, api, streams):
    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(
                name="Forecaster",
                instructions=INSTRUCTIONS,
                model=agents.OpenAIChatCompletionsModel(model, client) if api == "chat" else model,
                tools=[agents.function_tool(each) for each in FUNCTIONS.values()],
                output_type=Report,
            )
            if not streams:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


def langchain_model(url, model, api, **settings):
    settings |= {"use_responses_api": api == "responses", "stream_usage": True}
    return ChatOpenAI(model=model, base_url=url, api_key=KEY, max_retries=0, **settings)


def langchain_agent(url, model, api, strategy, streams):
    agent = create_agent(
        langchain_model(url, model, api),
        list(FUNCTIONS.values()),
        system_prompt=INSTRUCTIONS,
        response_format=strategy(Report),
    )
    question = {"messages": [HumanMessage(QUESTION)]}
    if not streams:
        return agent.invoke(question)["structured_response"]
    events = list(agent.stream(question, stream_mode=["messages", "values"]))
    return [state for mode, state in events if mode == "values"][-1]["structured_response"]


def langchain_bound(url, model, api, streams):
    llm = langchain_model(url, model, api, streaming=streams, require_finish_signal=True)
    tools = {name: tool(function) for name, function in FUNCTIONS.items()}
    messages = [SystemMessage(INSTRUCTIONS), HumanMessage(QUESTION)]
    for _ in tools:
        reply = llm.bind_tools(list(tools.values())).invoke(messages)
        assert reply.usage_metadata["output_tokens"]
        messages += [reply, *(tools[call["name"]].invoke(call) for call in reply.tool_calls)]
    return llm.with_structured_output(Report).invoke(messages)


def litellm_chat(url, model, provider, streams):
    where = {"model": f"{provider}/{model}", "api_base": url, "api_key": KEY, "max_retries": 0}
    ask = at_the_end(partial(litellm.completion, **where), response_format=Report)

    def stream(**fields):
        chunks = list(ask(**fields, stream=True, stream_options={"include_usage": True}))
        assert chunks[-1].usage.completion_tokens
        return litellm.stream_chunk_builder(chunks)

    return Report.model_validate_json(chat_loop(stream if streams else ask).content)


def litellm_responses(url, model, streams):
    where = {"model": f"openai/{model}", "api_base": url, "api_key": KEY, "max_retries": 0}
    ask = partial(litellm.responses, **where, text_format=Report)

    def stream(**fields):
        return list(ask(**fields, stream=True))[-1].response

    return Report.model_validate_json(responses_loop(stream if streams else ask).output_text)


def run(name, url, model):
    streams = name.endswith(" streamed")
    match name.removesuffix(" streamed").split():
        case ["openai", "chat", way]:
            return openai_chat(url, model, way)
        case ["openai", "responses", way]:
            return openai_responses(url, model, way)
        case ["agents", api]:
            return agents_sdk(url, model, api, streams)
        case ["langchain", api, "bind_tools"]:
            return langchain_bound(url, model, api, streams)
        case ["langchain", api, strategy]:
            kind = {"ToolStrategy": ToolStrategy, "ProviderStrategy": ProviderStrategy}[strategy]
            return langchain_agent(url, model, api, kind, streams)
        case ["litellm", "responses"]:
            return litellm_responses(url, model, streams)
        case ["litellm", provider]:
            return litellm_chat(url, model, provider, streams)
    raise LookupError(name)


def main():
    results, sys.stdout = sys.stdout, sys.stderr  # LiteLLM prints advice.
    for line in sys.stdin:
        calls.clear()
        try:
            report = run(*json.loads(line))
            assert isinstance(report, Report), report
            result = {"report": report.model_dump(), "calls": calls}
        except Exception:
            result = {"error": traceback.format_exc()}
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    main()
