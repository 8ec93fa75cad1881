// Calls to the gateway. Paths are relative, so the page works under any route prefix.

export const keys = {
  get admin() {
    return sessionStorage.getItem("muntin-admin-key") ?? "";
  },
  set admin(key) {
    sessionStorage.setItem("muntin-admin-key", key);
  },
};

// The gateway said no. `code` is its error's code, or a rebuild's status.
export class Refusal extends Error {
  constructor(status, reply) {
    super(reply.error.message ?? reply.error);
    this.status = status;
    this.code = reply.error.code ?? reply.status;
    this.reply = reply;
  }
}

// The gateway was not reached, or its answer broke off. What was asked for may still have happened.
export class NoAnswer extends Error {
  constructor(proxyStatus) {
    super(`The server did not answer${proxyStatus ? ` (HTTP ${proxyStatus})` : ""}.`);
  }
}

function unanswered() {
  throw new NoAnswer();
}

export async function request(path, { body, method = body ? "POST" : "GET", key = keys.admin, signal } = {}) {
  const headers = { ...(key && { authorization: `Bearer ${key}` }), ...(body && { "content-type": "application/json" }) };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal }).catch(unanswered);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw reply?.error ? new Refusal(response.status, reply) : new NoAnswer(response.status);
}

export const call = async (path, options) => (await request(path, options)).json().catch(unanswered);

// Yields a stream's events up to its closing line, and throws if it ends without one.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unanswered);
    if (done) unanswered();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(response.status, event);
      yield event;
    }
  }
}
