// One weighting and its reply. What comes from the model or the policy is set with textContent, so it stays text.
import { call, events } from "./api.js";
import * as snippets from "./snippets.js";
import { coloursOf, GREY, tokenSpans } from "./tokens.js";

const clone = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export class Pane {
  // `page` has the policy, the settings that the panes share, and what to do on a change or a failure.
  constructor(page, title, weights) {
    const { policy } = (this.page = page);
    this.root = document.getElementById("panes").appendChild(clone("pane"));
    this.root.ariaLabel = title;
    const colours = coloursOf(policy);
    this.sliders = new Map(policy.rewards.map((name) => [name, this.addSlider(name, colours.get(name))]));
    this.gamma = policy.has_negative ? this.addSlider("γ (negative)", GREY) : null;
    this.strength = policy.rewards.length > 1 ? this.addSlider("strength", GREY) : null;
    for (const [name, colour] of colours) {
      const key = this.part(".legend").appendChild(Object.assign(document.createElement("span"), { textContent: name }));
      key.style.setProperty("--colour", colour);
    }
    this.presets = [[null, { ...policy, weights: policy.default_weights }], ...Object.entries(policy.presets)];
    this.select = this.part("select");
    this.select.append(new Option("custom"), ...this.presets.map(([name]) => new Option(name ?? "default")));
    this.select.options[0].disabled = true;
    this.select.selectedIndex = 0;
    this.select.onchange = () => {
      this.set(this.presets[this.select.selectedIndex - 1][1]);
      page.onChange();
    };
    for (const button of this.root.querySelectorAll(".copy button")) button.onclick = () => this.copy(button.dataset.form);
    this.set({ ...policy, weights });
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  addSlider(name, colour) {
    const row = this.part(".sliders").appendChild(clone("slider"));
    row.style.setProperty("--colour", colour);
    row.querySelector("span").textContent = name;
    const input = row.querySelector("input");
    input.ariaLabel = name;
    input.oninput = () => {
      this.select.selectedIndex = 0;
      this.showValues();
    };
    input.onchange = () => this.page.onChange();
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

  // A preset goes by its name, since the sliders only have two decimals.
  request() {
    const { path, body } = this.page.shared();
    if (this.select.selectedIndex) return { path, body: { ...body, weights: this.presets[this.select.selectedIndex - 1][0] ?? undefined } };
    const weights = this.sliders.size ? Object.fromEntries([...this.sliders].map(([name, input]) => [name, input.valueAsNumber])) : undefined;
    return { path, body: { ...body, weights, gamma: this.gamma?.valueAsNumber, strength: this.strength?.valueAsNumber } };
  }

  get isCurrent() {
    return JSON.stringify(this.reply?.request) === JSON.stringify(this.request()) && !this.reply.failed;
  }

  show() {
    if (!this.reply) return;
    const { reply } = this, asTokens = this.page.showsTokens() && reply.tokens.length > 0;
    const detail = (text) => (this.part(".detail").textContent = text);
    if (asTokens) this.part(".reply").replaceChildren(...tokenSpans(reply, this.page.policy, detail));
    else this.part(".reply").textContent = reply.text;
    detail("Tap a token, or reach it with Tab and the arrow keys, for its probabilities.");
    this.part(".tokens").hidden = !asTokens;
    this.part(".thinking").hidden = !reply.thought;
    this.part(".thinking p").textContent = reply.thought;
    this.part(".stale-note").hidden = reply.failed || this.isCurrent;
    this.part(".copy").hidden = !reply.ended;
  }

  async generate() {
    this.running?.abort();
    const { signal } = (this.running = new AbortController());
    const request = this.request(), status = this.part(".status");
    const reply = (this.reply = { request, text: "", thought: "", tokens: [] });
    const streamed = { explain: this.page.policy.branches.length > 1, stream: true, stream_options: { include_usage: true } };
    status.classList.remove("failed");
    status.textContent = "Generating…";
    this.part(".copy pre").hidden = true;
    this.part(".copied").textContent = "";
    this.show();
    try {
      for await (const { choices: [choice], usage, prism } of events(await call(request.path, this.page.key(), { ...request.body, ...streamed }, signal))) {
        if (signal.aborted) return;
        reply.steering = prism;
        reply.text += choice?.text ?? choice?.delta.content ?? "";
        reply.thought += choice?.delta?.reasoning ?? "";
        reply.tokens.push(...(choice?.explain ?? []));
        reply.reason = choice?.finish_reason ?? reply.reason;
        reply.ended = Boolean(usage);
        if (usage) status.textContent = `${usage.completion_tokens} tokens${reply.reason === "length" ? ", cut off at the limit" : ""}`;
        this.show();
      }
    } catch (error) {
      if (signal.aborted) return;
      reply.failed = true;
      status.classList.add("failed");
      status.textContent = error.message;
      this.page.onFailure(error);
    }
  }

  // The code is shown too, since a page on plain HTTP may not write to the clipboard.
  async copy(form) {
    const code = snippets[form]({ ...this.reply.request, keyed: Boolean(this.page.key()) });
    Object.assign(this.part(".copy pre"), { textContent: code, hidden: false });
    const copied = await navigator.clipboard?.writeText(code).then(() => true, () => false);
    this.part(".copied").textContent = copied ? "Copied." : "Select it below.";
  }
}
