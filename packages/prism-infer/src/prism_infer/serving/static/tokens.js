// Showing a reply's tokens, each in the colour of the branch that pushed it most.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900", "#7b52c7"];
export const GREY = "#888888";

export function coloursOf(policy) {
  const names = [...policy.rewards, ...Object.keys(policy.always_on)];
  return new Map(names.map((name, i) => [name, COLOURS[i % COLOURS.length]]));
}

// A branch pushes a token by its coefficient times how much likelier than the mixture it finds the token.
// A reward that strength steers away from gets no credit, and nor does the negative branch, which only holds back.
function strongest({ logprob, branches }, policy, { weights, strength }) {
  const sum = (of) => Object.values(of).reduce((a, b) => a + b, 0);
  const usual = (name) => policy.default_weights[name] / sum(policy.default_weights);
  const stretched = (name) => Math.max(0, usual(name) + strength * (weights[name] - usual(name)));
  const fixed = new Map(Object.entries(policy.always_on));
  const share = (name) => fixed.get(name) ?? (policy.rewards.includes(name) ? (1 - sum(policy.always_on)) * stretched(name) : 0);
  const pushes = Object.entries(branches).map(([name, own]) => ({ name, push: share(name) * (own - logprob) }));
  return pushes.reduce((a, b) => (b.push > a.push ? b : a), { push: 0 });
}

function describe({ token, logprob, branches }) {
  const chances = [["mixture", logprob], ...Object.entries(branches)].map(([name, value]) => `${name} ${Math.exp(value).toPrecision(2)}`);
  return `Probability of ${JSON.stringify(token)}: ${chances.join(", ")}`;
}

// The tokens, cut to exactly the words of `text`, which lacks any thought before it and what is held back after it.
function within(tokens, text) {
  const whole = tokens.map(({ token }) => token).join("");
  const first = whole.lastIndexOf(text);
  if (first < 0) return tokens;
  let end = 0;
  const cut = tokens.map((entry) => {
    const start = end;
    end += entry.token.length;
    return { ...entry, token: text.slice(Math.max(0, start - first), Math.max(0, end - first)) };
  });
  return cut.filter(({ token }) => token);
}

// The tokens are one stop for Tab, and the arrow keys move among them.
export function tokenSpans({ tokens, text, steering }, policy, onDetail) {
  const entries = within(tokens.filter(({ shown }) => shown), text);
  const pushes = entries.map((entry) => strongest(entry, policy, steering));
  const most = pushes.reduce((largest, { push }) => Math.max(largest, push), 1e-3);
  const colours = coloursOf(policy);
  return entries.map((entry, i) => {
    const span = Object.assign(document.createElement("span"), { textContent: entry.token, title: describe(entry), tabIndex: i ? -1 : 0 });
    span.style.setProperty("--colour", colours.get(pushes[i].name) ?? GREY);
    span.style.setProperty("--strength", `${55 * Math.sqrt(pushes[i].push / most)}%`);
    span.onfocus = () => onDetail(span.title);
    span.onkeydown = ({ key }) => ({ ArrowLeft: span.previousSibling, ArrowRight: span.nextSibling })[key]?.focus();
    return span;
  });
}
