// The server decides whether a change is saved. Requests go one at a time, in the order of the keys, and each is sent
// until it is answered. That is safe, since a change has an id and counts once.

const SLOW_MILLISECONDS = 3000;
const TIMEOUT_MILLISECONDS = 20000;
const RETRY_MILLISECONDS = 1000;

// The server keeps this tab's history under its name. A reload keeps the name, and a duplicated tab gets its own.
const tab = sessionStorage.getItem("tab") ?? crypto.randomUUID();
sessionStorage.removeItem("tab");
addEventListener("pageshow", () => sessionStorage.removeItem("tab"));
addEventListener("pagehide", () => {
  sessionStorage.setItem("tab", tab);
  post("leave", {}, { keepalive: true }).catch(() => {});
});

export const connection = {
  state: null,
  unsaved: 0,
  trouble: "", // or "slow", "unreachable" or "replaced"
  advice: "", // from the server that has replaced ours
  onChange() {},
  onOutcome() {},
};

let last = Promise.resolve();
let refusals = 0;

export const canSave = () => Boolean(connection.state) && ["", "slow"].includes(connection.trouble);

// `body` may be a function, for a request that depends on the answers before it.
export function ask(path, body = {}) {
  return inTurn(() => send(path, typeof body === "function" ? body() : body));
}

// `change.saw` is the revision that the user was looking at. The answer has a `refusal` unless the change was saved.
export const save = (change) => submit(() => change);

// If a change before it is refused, this does nothing: the user meant that one, and not the one before.
export function undo() {
  const refusalsThen = refusals;
  return submit(() => {
    const step = connection.state.undo;
    return step && refusals === refusalsThen ? { kind: "undo", saw: step.revision } : null;
  });
}

async function submit(makeChange) {
  connection.unsaved += 1;
  connection.onChange();
  const answer = await inTurn(async () => {
    const change = makeChange();
    if (!change) return {};
    const outcome = await send("change", { ...change, id: crypto.randomUUID() }).catch((error) => ({ refusal: error.message }));
    if (outcome.refusal) refusals += 1;
    connection.onOutcome(change, outcome);
    return outcome;
  });
  connection.unsaved -= 1;
  connection.onChange();
  return answer;
}

function inTurn(request) {
  const answer = last.then(request);
  last = answer.catch(() => {});
  return answer;
}

async function send(path, body) {
  const { status, answer } = await untilAnswered(path, body);
  if (status === 403) {
    connection.advice = answer.error;
    setTrouble("replaced");
    return new Promise(() => {}); // no later request is sent
  }
  connection.state = answer.state ?? connection.state;
  setTrouble("");
  if (answer.error) throw new Error(answer.error);
  return answer;
}

async function untilAnswered(path, body) {
  const timer = setTimeout(() => setTrouble(connection.trouble || "slow"), SLOW_MILLISECONDS);
  for (;;) {
    try {
      const response = await post(path, body, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
      const answer = await response.json();
      clearTimeout(timer);
      return { status: response.status, answer };
    } catch (error) {
      setTrouble(error.name === "TimeoutError" ? "slow" : "unreachable");
      await new Promise((resume) => setTimeout(resume, RETRY_MILLISECONDS));
    }
  }
}

function post(path, body, options) {
  const query = connection.state ? `?session=${connection.state.session}` : "";
  const headers = { "Content-Type": "application/json" };
  return fetch(`/api/${path}${query}`, { method: "POST", headers, body: JSON.stringify({ ...body, tab }), ...options });
}

function setTrouble(trouble) {
  connection.trouble = trouble;
  connection.onChange();
}

// Another session on this port may give the same number to another image.
export const imageAddress = (card, size) => `/images/${card.image}/${size}?${connection.state.session}`;
