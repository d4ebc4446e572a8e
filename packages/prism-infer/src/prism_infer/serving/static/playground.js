// Everything that comes from the model or the policy is set with textContent, so it stays text.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900", "#7b52c7"];
const NEGATIVE_COLOUR = "#888888";
const byId = (id) => document.getElementById(id);
const clone = (id) => byId(id).content.firstElementChild.cloneNode(true);
let panes = [];

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${byId("key").value}` };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
  if (response.status === 401) byId("login").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed early");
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

class Pane {
  constructor(policy, start) {
    this.policy = policy;
    this.root = byId("panes").appendChild(clone("pane"));
    this.colours = new Map(policy.rewards.map((name, i) => [name, COLOURS[i % COLOURS.length]]));
    this.sliders = new Map(policy.rewards.map((name) => [name, this.addSlider(name, this.colours.get(name))]));
    this.gamma = policy.has_negative ? this.addSlider("γ (negative)", NEGATIVE_COLOUR) : null;
    this.strength = policy.rewards.length > 1 ? this.addSlider("strength", NEGATIVE_COLOUR) : null;
    const presets = [["default", { ...policy, weights: policy.default_weights }], ...Object.entries(policy.presets)];
    this.select = this.root.querySelector("select");
    this.select.append(new Option("custom"), ...presets.map(([name]) => new Option(name)));
    this.select.options[0].disabled = true;
    this.select.onchange = () => {
      this.set(presets[this.select.selectedIndex - 1][1]);
      this.generate();
    };
    this.select.selectedIndex = 0;
    this.set({ ...policy, weights: start });
  }

  addSlider(name, colour) {
    const row = this.root.querySelector(".sliders").appendChild(clone("slider"));
    row.style.setProperty("--colour", colour);
    row.querySelector("span").textContent = name;
    const input = row.querySelector("input");
    input.ariaLabel = name;
    input.oninput = () => {
      this.select.selectedIndex = 0;
      this.showValues();
    };
    input.onchange = () => this.generate();
    return input;
  }

  set({ weights, gamma, strength }) {
    const largest = Math.max(1, ...Object.values(weights));
    for (const [name, input] of this.sliders) input.value = weights[name] / largest;
    if (this.gamma) Object.assign(this.gamma, { max: Math.max(1, gamma), value: gamma });
    if (this.strength) Object.assign(this.strength, { max: Math.max(8, strength), value: strength });
    this.showValues();
  }

  showValues() {
    for (const input of this.root.querySelectorAll("input")) input.nextElementSibling.value = input.valueAsNumber.toFixed(2);
  }

  // A branch pushes a token by its coefficient times how much likelier than the mixture it finds the token.
  // A reward that strength steers away from gets no credit.
  colouredToken({ token, logprob, branches }, { weights, gamma, strength }) {
    const share = (of, name) => of[name] / Object.values(of).reduce((a, b) => a + b);
    const usual = (name) => share(this.policy.default_weights, name);
    const stretched = (name) => usual(name) + (strength ?? 1) * (share(weights, name) - usual(name));
    const fixed = new Map(Object.entries(this.policy.always_on));
    const left = 1 - [...fixed.values()].reduce((a, b) => a + b, 0);
    const positive = (name) => fixed.get(name) ?? (weights ? left * Math.max(0, stretched(name)) : 1);
    const coefficient = (name) => (name === "negative" ? -gamma : (1 + (gamma ?? 0)) * positive(name));
    const pushes = Object.entries(branches).map(([name, own]) => [name, coefficient(name) * (own - logprob)]);
    const [name, push] = pushes.reduce((a, b) => (b[1] > a[1] ? b : a));
    const span = Object.assign(document.createElement("span"), { textContent: token });
    span.title = Object.entries({ mixture: logprob, ...branches }).map(([key, value]) => `${key}: p = ${Math.exp(value).toPrecision(2)}`).join("\n");
    span.style.setProperty("--colour", this.colours.get(name) ?? NEGATIVE_COLOUR);
    span.style.setProperty("--strength", `${Math.min(70, 100 * Math.sqrt(Math.max(0, push)))}%`);
    return span;
  }

  async generate() {
    if (!byId("controls").reportValidity()) return;
    this.running?.abort();
    const { signal } = (this.running = new AbortController());
    const [reply, status] = [".reply", ".status"].map((selector) => this.root.querySelector(selector));
    const prompt = byId("prompt").value;
    const body = {
      ...(this.policy.chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
      weights: this.sliders.size ? Object.fromEntries([...this.sliders].map(([name, input]) => [name, input.valueAsNumber])) : null,
      gamma: this.gamma?.valueAsNumber,
      strength: this.strength?.valueAsNumber,
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
      seed: byId("seed").valueAsNumber,
      explain: byId("explain").checked,
      stream: true,
      stream_options: { include_usage: true },
    };
    reply.replaceChildren();
    status.classList.remove("failed");
    status.textContent = "Generating…";
    try {
      let reason;
      for await (const { choices: [choice], usage } of events(await call(this.policy.chat ? "v1/chat/completions" : "v1/completions", body, signal))) {
        if (signal.aborted) return;
        reason = choice?.finish_reason ?? reason;
        if (usage) status.textContent = `${usage.completion_tokens} tokens${reason === "length" ? ", cut off at the limit" : ""}`;
        else if (body.explain) reply.append(...choice.explain.map((token) => this.colouredToken(token, body)));
        else reply.append(choice.text ?? choice.delta.content);
      }
    } catch (error) {
      if (signal.aborted) return;
      status.classList.add("failed");
      status.textContent = error.message;
    }
  }
}

async function connect() {
  try {
    const [{ id, prism }] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = id;
    byId("problem").textContent = "";
    byId("login").hidden = true;
    byId("panes").replaceChildren();
    if (prism.branches.length === 1) Object.assign(byId("explain"), { checked: false, disabled: true }); // nothing to compare
    const favouring = (favoured) => Object.fromEntries(prism.rewards.map((name) => [name, name === favoured ? 0.9 : 0.1]));
    panes = [prism.rewards.at(0), prism.rewards.at(-1)].map((name) => new Pane(prism, favouring(name)));
  } catch (error) {
    byId("problem").textContent = error.message;
  }
}

const generateAll = () => panes.forEach((pane) => pane.generate());
for (const [id, action] of [["controls", generateAll], ["login", connect]]) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}
byId("explain").onchange = generateAll;
connect();
