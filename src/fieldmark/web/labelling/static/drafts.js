// Pages with corrections that are not confirmed yet. They wait through other views and reloads.

import { hasEdits, renameIn } from "./page.js";
import { tabStore } from "./storage.js";

const keyOf = ({ kind, label, photo }) => JSON.stringify([kind, label, photo?.id]);
const load = () => tabStore.get("drafts", []);
const save = (pages) => tabStore.set("drafts", pages.filter(hasEdits));

export const findDraft = (source) => load().find((page) => keyOf(page.source) === keyOf(source));

export function keepDraft(page) {
  save([...load().filter((each) => keyOf(each.source) !== keyOf(page.source)), page]);
}

/** Take photos out of the drafts, since they have been answered or drawn for an audit. */
export function dropFromDrafts(photos) {
  const ids = new Set(photos.map((photo) => photo.id));
  save(load().map((page) => ({ ...page, photos: page.photos.filter((photo) => !ids.has(photo.id)) })));
}

export function renameInDrafts(from, to) {
  const pages = load();
  for (const page of pages) renameIn(page, from, to);
  save(pages);
}
