// Requests go one at a time, so that labels, undoing and renaming reach the file in the order of the keys.

export const connection = { state: null, unsaved: 0, isGone: false, refusal: "", onChange() {} };

let last = Promise.resolve();

// `body` may be a function, for a request that depends on the answers before it.
export function ask(path, body) {
  const answer = last.then(() => send(path, typeof body === "function" ? body() : body));
  last = answer.catch(() => {});
  return answer;
}

// Like `ask`. The page says "Saved" only once every such request has been answered.
export async function save(path, body) {
  connection.unsaved += 1;
  connection.refusal = "";
  connection.onChange();
  try {
    return await ask(path, body);
  } catch (error) {
    connection.refusal = `The last change was not saved. ${error.message}`;
    throw error;
  } finally {
    connection.unsaved -= 1;
    connection.onChange();
  }
}

async function send(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const query = connection.state ? `?session=${connection.state.session}` : "";
  let response, answer;
  try {
    response = await fetch(`/api/${path}${query}`, { ...(body && post), signal: AbortSignal.timeout(15000) });
    answer = await response.json();
    connection.isGone = response.status === 403; // another session has this port now
  } catch {
    connection.isGone = true;
  }
  if (answer?.state) connection.state = answer.state;
  connection.onChange();
  if (connection.isGone) throw new Error("The server did not answer.");
  if (!response.ok) throw new Error(answer.error);
  return answer;
}
