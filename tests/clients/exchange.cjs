const OpenAI = require("openai");

async function exchange(baseURL) {
  const chat = new OpenAI({ baseURL, apiKey: "key" }).chat.completions;
  const messages = [{ role: "user", content: "Look up a word." }];
  const tools = [{ type: "function", function: { name: "look_up", parameters: { type: "object" } } }];
  const reply = await chat.stream({ model: "emulated", messages, tools, tool_choice: "required" }).finalMessage();
  const [call] = reply.tool_calls;
  messages.push(reply, { role: "tool", tool_call_id: call.id, content: "found" });
  let answer = "";
  for await (const chunk of await chat.create({ model: "emulated", messages, stream: true })) {
    answer += chunk.choices[0].delta.content ?? "";
  }
  return { word: JSON.parse(call.function.arguments).word, answer };
}

exchange(process.argv[2]).then((result) => console.log(JSON.stringify(result)));
