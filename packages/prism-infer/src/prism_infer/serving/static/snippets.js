// A request as code to run elsewhere. The API key is named, and never written out.
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value); // a string or a number, which Python reads alike
  return `{${Object.entries(value).map(([name, item]) => `${literal(name)}: ${literal(item)}`).join(", ")}}`;
}

export function curl({ path, body, keyed }) {
  const headers = ["-H 'Content-Type: application/json'", ...(keyed ? ['-H "Authorization: Bearer $PRISM_API_KEY"'] : [])];
  return [`curl ${quoted(new URL(path, location.href).href)}`, ...headers, `-d ${quoted(JSON.stringify(body))}`].join(" \\\n  ");
}

export function python({ body, keyed }) {
  const { weights, gamma, strength, ...usual } = body;
  const ours = Object.entries({ weights, gamma, strength }).filter(([, value]) => value !== undefined);
  const fields = ours.length ? { ...usual, extra_body: Object.fromEntries(ours) } : usual;
  const key = keyed ? 'os.environ["PRISM_API_KEY"]' : '"none"';
  return [
    ...(keyed ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(new URL("v1", location.href).href)}, api_key=${key})`,
    `reply = client.${body.messages ? "chat." : ""}completions.create(`,
    ...Object.entries(fields).map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    `print(reply.choices[0].${body.messages ? "message.content" : "text"})`,
  ].join("\n");
}
