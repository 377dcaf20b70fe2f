import { readFileSync } from "node:fs";
import OpenAI from "openai";

const client = new OpenAI();
const { input } = JSON.parse(readFileSync(0, "utf8"));
const lookUp = {
  name: "look_up",
  parameters: { type: "object", properties: { key: { type: "string" } } },
  parse: JSON.parse,
  function: ({ key }) => `found ${key}`,
};

const answers = new Set();
for (const model of ["chat", "messages"]) {
  for (const stream of [false, true]) {
    const messages = [{ role: "user", content: input }];
    const tools = [{ type: "function", function: lookUp }];
    answers.add(await client.chat.completions.runTools({ model, stream, messages, tools }).finalContent());
  }
}
const response = await client.responses.stream({ model: "responses", input: `${input} found it` }).finalResponse();
answers.add(response.output.at(-1).content[0].text);
console.log(JSON.stringify([...answers].join()));
