// This tab's saved steps, newest last, so that it never undoes another tab's.

import { call } from "./api.js";
import { toast } from "./dialogs.js";
import { onOutbox, settled } from "./outbox.js";
import { refreshStatus } from "./status.js";
import { tabStore } from "./storage.js";

const LIMIT = 100;
const restorers = {};
let entries = [], undoing = false;

const save = () => tabStore.set("history", entries);

export function loadHistory() {
  entries = tabStore.get("history", []);
}

/** An entry has a `kind`, a `text`, and either its `steps` or the `request` that will give them. */
export function remember(entry) {
  entries = [...entries, entry].slice(-LIMIT);
  save();
}

/** Say how to show an entry of this kind again. It is called with the entry and the newest step. */
export function onUndo(kind, restore) {
  restorers[kind] = restore;
}

onOutbox((request, steps) => {
  const entry = request && entries.find((each) => each.request === request);
  if (!entry) return;
  entry.steps = steps;
  save();
});

export async function undoSaved() {
  if (undoing) return;
  undoing = true;
  try {
    if (!(await settled())) return toast("Undo has to wait until your answers are saved.");
    entries = entries.filter((entry) => entry.steps?.length);
    const entry = entries.at(-1);
    if (!entry) return toast("There is nothing to undo in this tab.");
    const { step } = await call("undo", { steps: entry.steps }).catch((error) => {
      if (error.refused) forget(entry); // or it would bar the way to all earlier ones
      throw error;
    });
    forget(entry);
    await refreshStatus();
    restorers[entry.kind](entry, step);
    toast(`Undone: ${entry.text}.`);
  } catch (error) {
    toast(error.message);
  } finally {
    undoing = false;
  }
}

function forget(entry) {
  entries = entries.filter((each) => each !== entry);
  save();
}
