// JSON in the browser's storage, kept apart for each folder of labels.
// Where storage is full or forbidden, the page works on from memory.

import { storageKey } from "./api.js";

function attempt(action, fallback) {
  try {
    return action() ?? fallback;
  } catch {
    return fallback;
  }
}

const store = (name) => ({
  get: (key, fallback) => attempt(() => JSON.parse(window[name].getItem(storageKey(key))), fallback),
  set: (key, value) => attempt(() => window[name].setItem(storageKey(key), JSON.stringify(value))),
  remove: (key) => attempt(() => window[name].removeItem(storageKey(key))),
  /** The values whose keys start with `prefix`, in the order of the keys. */
  values: (prefix) => attempt(() => Object.keys(window[name])
    .filter((key) => key.startsWith(storageKey(prefix))).sort()
    .map((key) => JSON.parse(window[name].getItem(key))), []),
});

export const browserStore = store("localStorage"); // outlives the tab
export const tabStore = store("sessionStorage"); // outlives a reload
