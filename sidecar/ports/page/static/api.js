// Calls the sidecar. The token lives in this variable and nowhere else.

import { byId } from "./dom.js";

const TIMEOUT_MS = 15000;
let token = "";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.wantsToken = status === 401;
  }
}

// `candidate` replaces the token only if it is accepted, so a slip does not lock the page.
export async function call(method, path, query, candidate = "") {
  const headers = {};
  if (candidate || token) headers.Authorization = `Bearer ${candidate || token}`;
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const reply = await fetch(`page/${path}?${new URLSearchParams(query)}`, { method, headers, signal });
  const body = await reply.json();
  if (!reply.ok) throw new Refusal(reply.status, body.error);
  if (candidate) token = candidate;
  return body;
}

// The same, asking for a token for as long as one is wanted and the user offers one.
// With no `question`, the sidecar's refusal is the question. With `anew`, it asks at once.
export async function callAsking(question, method, path, query, anew = false) {
  let candidate = anew ? await ask(question) : "";
  if (anew && !candidate) return null;
  for (;;) {
    try {
      return await call(method, path, query, candidate);
    } catch (error) {
      if (!error.wantsToken) throw error;
      const asked = question || error.message;
      candidate = await ask(candidate ? `That token was refused. ${asked}` : asked);
      if (!candidate) throw error;
    }
  }
}

function ask(question) {
  const [dialog, input] = [byId("token-dialog"), byId("token")];
  if (dialog.open) return "";
  byId("token-label").textContent = question;
  dialog.showModal();
  return new Promise((resolve) => {
    let answer = "";
    byId("token-cancel").onclick = () => dialog.close();
    byId("token-form").onsubmit = (event) => {
      event.preventDefault();
      answer = input.value.trim();
      dialog.close();
    };
    dialog.onclose = () => {
      input.value = "";
      resolve(answer);
    };
  });
}
