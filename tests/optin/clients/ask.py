"""Reads {client, url, stream} from each line of input, asks once on default settings, and writes {text, error}."""

import asyncio
import json
import sys

from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

KEY, PROMPT = "sk-test", "Hello"
GPT, CLAUDE, GEMINI = "gpt-4.1", "claude-sonnet-4-5", "gemini-2.5-flash"


async def langchain(api, url, stream):
    if api == "messages":
        model = ChatAnthropic(model=CLAUDE, base_url=url, api_key=KEY)
    elif api == "gemini":
        model = ChatGoogleGenerativeAI(model=GEMINI, base_url=url, api_key=KEY)
    else:
        model = ChatOpenAI(model=GPT, base_url=f"{url}/v1", api_key=KEY, use_responses_api=api == "responses")
    if stream:
        async for chunk in model.astream(PROMPT):
            yield chunk.text
    else:
        yield (await model.ainvoke(PROMPT)).text


async def pydantic_ai(api, url, stream):
    if api == "messages":
        model = AnthropicModel(CLAUDE, provider=AnthropicProvider(base_url=url, api_key=KEY))
    elif api == "gemini":
        model = GoogleModel(GEMINI, provider=GoogleProvider(base_url=url, api_key=KEY))
    else:
        kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
        model = kind(GPT, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    if stream:
        async with Agent(model).run_stream(PROMPT) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text
    else:
        yield (await Agent(model).run(PROMPT)).output


async def main():
    for line in sys.stdin:
        request = json.loads(line)
        library, api = request["client"].split()
        ask = {"langchain": langchain, "pydantic-ai": pydantic_ai}[library]
        outcome = {"text": "", "error": None}
        try:
            async for text in ask(api, request["url"], request["stream"]):
                outcome["text"] += text
        except Exception as error:
            outcome["error"] = f"{type(error).__name__}: {error}"
        print("outcome", json.dumps(outcome), flush=True)


asyncio.run(main())
