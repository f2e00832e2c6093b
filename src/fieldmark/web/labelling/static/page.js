// A page of photos with the corrections that are not confirmed yet. It is plain data, so that it
// can be stored: {source, step, photos, edits, earlier}.
//   source: where the photos come from; see sources.js
//   step: the newest step when they were fetched
//   edits: by photo id, {label} (null for "none of these") or {skip: true}
//   earlier: the edits before each correction

export const newPage = (source, { step, photos }) => ({ source, step, photos, edits: {}, earlier: [] });

export const hasEdits = (page) => page.photos.some((photo) => page.edits[photo.id]);

/** The names in the corrections, which need not be classes yet. */
export const namesIn = (page) => [...new Set(Object.values(page.edits).map((edit) => edit?.label).filter(Boolean))];

/** Give photos an edit, or take theirs away with undefined. */
export function correct(page, photos, edit) {
  page.earlier.push(page.edits);
  page.edits = { ...page.edits, ...Object.fromEntries(photos.map((photo) => [photo.id, edit])) };
}

/** The one class that is suggested for the whole page, if there is one. */
export function suggestion({ source, photos }) {
  const guess = photos[0]?.guess ?? null;
  return ["label", "skipped"].includes(source.kind) && photos.every((photo) => photo.guess === guess) ? guess : null;
}

/** What confirming does with a photo: an edit, or nothing. */
export function outcome(page, photo) {
  if (page.edits[photo.id]) return page.edits[photo.id];
  if (page.source.kind === "doubted") return photo.answer;
  const takesGuesses = ["label", "skipped", "set-aside"].includes(page.source.kind);
  return takesGuesses && photo.guess !== null ? { label: photo.guess } : null;
}

/** Follow a class that was renamed or merged. */
export function renameIn(page, from, to) {
  const edits = [page.edits, ...page.earlier].flatMap(Object.values);
  for (const each of [page.source, ...edits, ...page.photos.map((photo) => photo.answer)]) {
    if (each?.label === from) each.label = to;
  }
  for (const photo of page.photos) if (photo.guess === from) photo.guess = to;
}
