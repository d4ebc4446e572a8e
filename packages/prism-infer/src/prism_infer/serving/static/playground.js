// The page: the prompt and settings that two panes share.
import { call, Unauthorized } from "./api.js";
import { Pane } from "./pane.js";

const byId = (id) => document.getElementById(id);
let panes = [];

const page = {
  key: () => byId("key").value,
  showsTokens: () => byId("explain").checked,
  shared() {
    const prompt = byId("prompt").value, { chat } = this.policy;
    const body = {
      model: this.model,
      ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
      seed: byId("seed").valueAsNumber,
    };
    return { path: chat ? "v1/chat/completions" : "v1/completions", body };
  },
  // Every pane that is out of date answers again, so that both are always to the same prompt.
  onChange() {
    showAll();
    if (byId("controls").reportValidity()) panes.filter((pane) => !pane.isCurrent).forEach((pane) => pane.generate());
  },
  onFailure(error) {
    if (error instanceof Unauthorized) byId("login").hidden = false;
  },
};

const showAll = () => panes.forEach((pane) => pane.show());

async function connect() {
  try {
    const [{ id, prism }] = (await (await call("v1/models", page.key())).json()).data;
    byId("model").textContent = page.model = id;
    byId("problem").textContent = "";
    byId("login").hidden = true;
    if (JSON.stringify(prism) === JSON.stringify(page.policy)) return; // the sliders stay
    page.policy = prism;
    byId("panes").replaceChildren();
    if (prism.branches.length === 1) Object.assign(byId("explain"), { checked: false, disabled: true }); // nothing to compare
    const favouring = (favoured) => Object.fromEntries(prism.rewards.map((name) => [name, name === favoured ? 0.9 : 0.1]));
    panes = [["First weighting", 0], ["Second weighting", -1]].map(([title, at]) => new Pane(page, title, favouring(prism.rewards.at(at))));
  } catch (error) {
    byId("problem").textContent = error.message;
    page.onFailure(error);
  }
}

async function generateAll() {
  if (!panes.length) await connect();
  panes.forEach((pane) => pane.generate());
}

for (const [id, action] of [["controls", generateAll], ["login", connect]]) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}
byId("controls").oninput = showAll;
connect();
