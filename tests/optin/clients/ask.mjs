// Reads {client, url, stream} from each line of input, asks once on default settings, and writes {text, error}.
import { createInterface } from "node:readline";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createGoogleGenerativeAI } from "@ai-sdk/google";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";
import OpenAI from "openai";

const apiKey = "sk-test";
const prompt = "Hello";
const chatRequest = { model: "gpt-4.1", messages: [{ role: "user", content: prompt }] };
const responsesRequest = { model: "gpt-4.1", input: prompt };
const openai = (url) => new OpenAI({ baseURL: `${url}/v1`, apiKey });

function throughAi(modelAt) {
  return async function* (url, stream) {
    const model = modelAt(url);
    if (!stream) return yield (await generateText({ model, prompt })).text;
    let failure;
    yield* streamText({ model, prompt, onError: ({ error }) => (failure ??= error) }).textStream;
    if (failure) throw failure;
  };
}

const clients = {
  async *"openai chat"(url, stream) {
    const answer = await openai(url).chat.completions.create({ ...chatRequest, stream });
    if (!stream) return yield answer.choices[0].message.content;
    for await (const chunk of answer) yield chunk.choices[0]?.delta.content ?? "";
  },
  async *"openai responses"(url, stream) {
    const answer = await openai(url).responses.create({ ...responsesRequest, stream });
    if (!stream) return yield answer.output_text;
    for await (const event of answer) if (event.type === "response.output_text.delta") yield event.delta;
  },
  async *"openai chat helper"(url) {
    yield await openai(url).chat.completions.stream(chatRequest).finalContent();
  },
  async *"openai responses helper"(url) {
    yield (await openai(url).responses.stream(responsesRequest).finalResponse()).output[0].content[0].text;
  },
  "ai chat": throughAi((url) => createOpenAI({ baseURL: `${url}/v1`, apiKey }).chat("gpt-4.1")),
  "ai responses": throughAi((url) => createOpenAI({ baseURL: `${url}/v1`, apiKey })("gpt-4.1")),
  "ai messages": throughAi((url) => createAnthropic({ baseURL: `${url}/v1`, apiKey })("claude-sonnet-4-5")),
  "ai gemini": throughAi((url) => createGoogleGenerativeAI({ baseURL: `${url}/v1beta`, apiKey })("gemini-2.5-flash")),
};

for await (const line of createInterface({ input: process.stdin })) {
  const { client, url, stream } = JSON.parse(line);
  const outcome = { text: "", error: null };
  try {
    for await (const text of clients[client](url, stream)) outcome.text += text;
  } catch (error) {
    outcome.error = `${error.name}: ${error.message ?? JSON.stringify(error)}`;
  }
  console.log("outcome " + JSON.stringify(outcome));
}
