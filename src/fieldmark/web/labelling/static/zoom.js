// One photo of the page, large, beside labelled examples of its likely classes.

import { dismissible } from "./dialogs.js";
import { $, el, fill, key, percent } from "./dom.js";
import { examplesOf } from "./examples.js";
import { magnify, stepInGroup, view } from "./viewer.js";

const dialog = dismissible($("#zoom"));
const viewer = $("#zoom-viewer");
let sheet, index;

/** The photo in the zoom, while that is open. */
export const zoomed = () => (dialog.open ? sheet.photos[index] : null);

/** `page` is {photos, likely(photo), pills(photo), answer(label)}. */
export function openZoom(page, at) {
  sheet = page;
  if (!dialog.open) dialog.showModal();
  show(at);
}

export const closeZoom = () => dialog.close();

function show(at) {
  if (!sheet.photos[at]) return;
  index = at;
  const photo = sheet.photos[at];
  view(viewer, photo);
  fill($("#zoom-name"), el("bdi", { title: photo.path }, (photo.count > 1 && photo.group) || photo.path.split(/[/\\]/).at(-1)),
    el("span.muted", {}, `${at + 1} of ${sheet.photos.length}`));
  $("#zoom-previous").ariaDisabled = String(at === 0);
  $("#zoom-next").ariaDisabled = String(at === sheet.photos.length - 1);
  showLikely();
  showMarks();
}

export function showMarks() {
  if (zoomed()) fill($("#zoom-marks"), sheet.pills(zoomed()));
}

export function showLikely() {
  const photo = zoomed();
  if (!photo) return;
  const likely = sheet.likely(photo);
  fill($("#zoom-likely"), likely.map(([name, chance], rank) =>
    el("button.candidate", { type: "button", onclick: () => sheet.answer(name) },
      el("span.row", {}, key(rank + 1), el("bdi", {}, name), el("span.chance", {}, percent(chance))),
      examplesOf(name, { count: 3, size: "medium", near: photo }))),
    !likely.length && el("p.muted", {}, "Once some photos have labels, the likely classes appear here with their examples."));
}

$("#zoom-previous").onclick = () => show(index - 1);
$("#zoom-next").onclick = () => show(index + 1);

export const zoomKeys = {
  ArrowLeft: () => show(index - 1),
  ArrowRight: () => show(index + 1),
  ArrowUp: () => stepInGroup(viewer, -1),
  ArrowDown: () => stepInGroup(viewer, 1),
  " ": () => magnify(viewer),
  "+": closeZoom,
  "=": closeZoom,
  Enter: closeZoom,
};
