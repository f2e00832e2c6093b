// The server's state, asked for every second.

import { call } from "./api.js";

export let status = null;
export let failure = null; // why the last attempt to reach the server failed

const listeners = [];
let asked = 0, heard = 0;

export function onStatus(listener) {
  listeners.push(listener);
}

export async function refreshStatus() {
  const turn = ++asked;
  const [reply, error] = await call("status").then((reply) => [reply, null], (error) => [status, error]);
  if (turn < heard) return; // overtaken by a later request
  [heard, status, failure] = [turn, reply, error];
  for (const listener of listeners) listener();
}

export function poll() {
  setTimeout(async () => {
    try {
      await refreshStatus();
    } finally {
      poll();
    }
  }, document.hidden ? 5000 : 1000);
}
