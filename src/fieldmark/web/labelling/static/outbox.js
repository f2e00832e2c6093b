// Answers on their way to the server. Each stays in the browser's storage until the server has
// stored it, and is always sent with the same token, by which the server knows a repetition.

import { call } from "./api.js";
import { ask } from "./dialogs.js";
import { plural } from "./dom.js";
import { refreshStatus, status } from "./status.js";
import { browserStore } from "./storage.js";

const RETRY_MS = 1000;
const listeners = [];
let queue = [], sending = null;

export let failure = null; // why the oldest entry is still here

/** The listener hears of every change, and gets (request, steps) when an entry leaves. */
export function onOutbox(listener) {
  listeners.push(listener);
}

/** The ids of the photos whose answers the server may not have yet. */
export const unsaved = () =>
  queue.flatMap((entry) => [...entry.answers.map((answer) => answer.photo), ...entry.skipped]);

/** Send what a reload or a closed tab left behind. */
export function resume() {
  queue = browserStore.values("outbox:");
  start();
}

/** Queue {since, answers, skipped}, and return its token. */
export function send(answers) {
  // randomUUID is missing on plain http, which is how a tablet connects.
  const request = [Date.now(), ...crypto.getRandomValues(new Uint32Array(3))].join("-");
  queue.push(keep({ request, ...answers }));
  start();
  return request;
}

/** Resolves to whether everything is stored, after waiting a little for that. */
export async function settled() {
  await Promise.race([sending, pause(failure ? 0 : 3000)]);
  return !queue.length;
}

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const notify = (...details) => listeners.forEach((listener) => listener(...details));

function keep(entry) {
  browserStore.set(`outbox:${entry.request}`, entry);
  return entry;
}

function start() {
  notify();
  if (queue.length) sending ??= drain();
}

async function drain() {
  while (queue.length) {
    const [entry] = queue;
    let steps;
    try {
      ({ steps } = await call("answers", entry));
    } catch (error) {
      failure = error;
      notify();
      await (error.refused ? amend(entry, error).then(keep) : pause(RETRY_MS));
      continue;
    }
    failure = null;
    browserStore.remove(`outbox:${queue.shift().request}`);
    notify(entry.request, steps);
    refreshStatus();
  }
  sending = null;
}

/** Only the person may decide what becomes of answers that the server refuses. */
async function amend(entry, error) {
  if (!error.photos) {
    const choice = await ask("These answers were not saved", error.message, ["Discard them", "Try again"]);
    return choice === 0 ? Object.assign(entry, { answers: [], skipped: [] }) : entry;
  }
  await refreshStatus();
  const { step } = status;
  const choice = await ask("Answered elsewhere",
    `Another tab has answered ${plural(error.photos.length, "photo")} differently from what you confirmed here. ` +
    "Your other answers are saved either way.", ["Keep those answers", "Use mine"]);
  if (choice === 0) entry.answers = entry.answers.filter(({ photo }) => !error.photos.includes(photo));
  if (choice === 1) entry.since = step;
  return entry;
}
