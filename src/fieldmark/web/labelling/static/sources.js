// Where pages come from, and the one that is fetched ahead. A source is one of
//   {kind: "label", label?}   {kind: "skipped"}   {kind: "doubted"}   {kind: "set-aside"}
//   {kind: "similar", photo, step, seen?}   {kind: "browse", label, seen?}
// where `seen` holds the ids on the earlier pages of a list that is leafed through.

import { call, preload } from "./api.js";
import { unsaved } from "./outbox.js";
import { newPage } from "./page.js";

const MAX_PHOTOS = 2000; // the server's limit for one request

const isList = (source) => ["similar", "browse"].includes(source.kind);

/** A page without the photos in `shown`, and without those whose answers are on their way. */
export async function fetchPage(source, count, shown = []) {
  const { kind, label, photo, seen = [] } = source;
  const exclude = [...shown.map((each) => each.id), ...unsaved(), ...seen].slice(0, MAX_PHOTOS);
  if (kind === "label" || kind === "skipped") {
    return newPage(source, await call("page", { count, label, exclude, skipped: kind === "skipped" }));
  }
  const route = { similar: "similar", browse: "examples", doubted: "doubted", "set-aside": "to-review" }[kind];
  const reply = await call(route, { count: Math.min(MAX_PHOTOS, count + exclude.length), label, photo: photo?.id });
  const photos = reply.photos.filter((each) => !exclude.includes(each.id));
  const leads = photo && !photo.answer && !seen.length; // so that it can be named with its like
  if (leads) photos.unshift(photo);
  return newPage(source, { step: leads ? source.step : reply.step, photos: photos.slice(0, count) });
}

/** The source of the page after this one. */
export function following({ source, photos }) {
  return isList(source) ? { ...source, seen: [...(source.seen ?? []), ...photos.map((each) => each.id)] } : source;
}

let ahead = null; // {after, count, page, images}
let turn = 0;

/** Fetch the page that follows `after`, with its thumbnails. It replaces an earlier one when whole. */
export async function fetchAhead(after, grid) {
  const mine = ++turn, count = grid.capacity;
  const page = await fetchPage(following(after), count, after.photos).catch(() => null);
  if (!page || mine !== turn) return;
  const next = { after, count, page };
  if (ahead?.after !== after) ahead = next;
  next.images = await preload(page.photos, grid.sizeFor(page.photos.length));
  if (mine === turn) ahead = next;
}

/** The page that was fetched to follow `after`, if it is of use. */
export function takeAhead(after, grid) {
  const usable = ahead?.after === after && ahead.count === grid.capacity && ahead.page.photos.length;
  const page = usable ? ahead.page : null;
  dropAhead();
  return page;
}

export function dropAhead() {
  ahead = null;
  turn++;
}
