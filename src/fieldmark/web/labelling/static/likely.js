// The likely classes of the photos on the page.

import { call } from "./api.js";

let byPhoto = {}, turn = 0;

/** Resolves to whether they arrived, and are still wanted. */
export async function loadLikely(photos) {
  const mine = ++turn;
  byPhoto = {};
  const reply = photos.length && await call("likely", { photos: photos.map((photo) => photo.id) }).catch(() => null);
  if (!reply || mine !== turn) return false;
  byPhoto = reply.likely;
  return true;
}

/** Up to five [name, probability] pairs; for several photos, their mean. The hopeless are left out. */
export function likelyFor(photos) {
  const sums = new Map();
  for (const [name, chance] of photos.flatMap((photo) => byPhoto[photo.id] ?? [])) {
    sums.set(name, (sums.get(name) ?? 0) + chance / photos.length);
  }
  return [...sums].sort((a, b) => b[1] - a[1]).filter(([, chance], rank) => rank < 2 || (rank < 5 && chance >= 0.005));
}
