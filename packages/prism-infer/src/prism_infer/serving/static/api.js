// Calling the server, and saying what to do when that fails.
export class Unauthorized extends Error {}

export async function call(path, key, body, signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
  } catch {
    throw new Error("The server cannot be reached. Check that prism-infer serve is running, and try again.");
  }
  if (response.ok) return response;
  if (response.status === 401) throw new Unauthorized("Enter this server's API key above.");
  const ours = await response.json().then((reply) => reply.error?.message, () => null);
  throw new Error(ours ?? `Something in front of the server answered ${response.status}. Check that the server is running behind it, and try again.`);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended. Check that the server is running, and try again.");
    const parts = (buffer + value).split("\n\n");
    buffer = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
