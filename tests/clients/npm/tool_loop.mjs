// Runs a loop of tool calls with Vercel's AI SDK, and prints what came of it as JSON.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { url, key, api, stream, options } = JSON.parse(process.argv[2]);
const provider = createOpenAI({ baseURL: `${url}/v1`, apiKey: key });

const sentTypes = new Set();
const plainFetch = globalThis.fetch;
globalThis.fetch = (address, request) => {
    for (const item of JSON.parse(request.body).input ?? []) sentTypes.add(item.type ?? "message");
    return plainFetch(address, request);
};

const request = {
    model: provider[api]("scripted"),
    prompt: "Is it warmer in Köln or in Oslo?",
    tools: {
        temperature: tool({
            description: "The temperature in a city.",
            inputSchema: z.object({ city: z.string() }),
            execute: async ({ city }) => `${city.length * 7} degrees in ${city}`,
        }),
    },
    stopWhen: stepCountIs(5),
    maxRetries: 0,
    providerOptions: { openai: options },
};
const result = stream ? streamText(request) : await generateText(request);
const steps = (await result.steps).map((step) => ({
    text: step.text,
    reasoning: step.reasoningText ?? "",
    cities: step.toolCalls.map((call) => call.input.city),
    finishReason: step.finishReason,
    warnings: step.warnings,
}));
console.log(JSON.stringify({ steps, sentTypes: [...sentTypes] }));
