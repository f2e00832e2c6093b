// The page on the screen: showing it, correcting it and confirming it.

import { emptyState, toast } from "./dialogs.js";
import { $, changeDetector, el, fill, guessPill, icon, key, labelPill, number, percent, plural, setText } from "./dom.js";
import { dropFromDrafts, findDraft, keepDraft, renameInDrafts } from "./drafts.js";
import { Glance } from "./glance.js";
import { Grid } from "./grid.js";
import { remember, undoSaved } from "./history.js";
import { likelyFor, loadLikely } from "./likely.js";
import { digitsStartNames } from "./names.js";
import { send } from "./outbox.js";
import { correct, hasEdits, namesIn, newPage, outcome, renameIn, suggestion } from "./page.js";
import { pickClass } from "./picker.js";
import { dropAhead, fetchAhead, fetchPage, following, takeAhead } from "./sources.js";
import { failure, onStatus, status } from "./status.js";
import { heading, nothingLeft } from "./wording.js";
import { closeZoom, openZoom, showLikely, showMarks, zoomed } from "./zoom.js";

export const grid = new Grid($("#grid"), { onchange: showActions, onzoom: zoom });
const glance = new Glance(500);
let page = null; // null while another view is open
let fetching = null; // a token of the fetch that will replace an empty page
let navigate; // opens a source in its view

export function connect(open) {
  navigate = open;
}

export const currentSource = () => page?.source;

/** Show a source: the page that was given, or one left with corrections, or a new one. */
export function openSheet(source, given = findDraft(source)) {
  dropAhead();
  if (given) return show(given);
  show(newPage(source, { photos: [] }));
  refill();
}

export function closeSheet() {
  closeZoom();
  dropAhead();
  page = fetching = null;
}

/** Fetch the page again, unless that would lose corrections. */
export function reload() {
  if (page) openSheet(page.source);
}

export function followRename(from, to) {
  renameInDrafts(from, to);
  if (!page) return;
  renameIn(page, from, to);
  openSheet(page.source, page);
}

async function refill() {
  const token = (fetching = {});
  const next = await fetchPage(page.source, grid.capacity).catch((error) => error);
  if (fetching !== token) return;
  fetching = null;
  if (next.photos?.length) show(next);
  else if (next.photos) showEmpty(nothingLeft(page.source, navigate));
  else showEmpty(emptyState("The next page has to wait", next.message));
}

function showEmpty(state) {
  if ($("#empty").textContent !== state.textContent) fill($("#empty"), state); // keeps the focus
  $("#sheet").classList.add("is-empty");
}

function show(next) {
  [page, fetching] = [next, null];
  const { title, hint, aside } = page.photos.length ? heading(page) : {};
  fill($("#title"), title);
  fill($("#hint"), hint);
  fill($("#aside"), aside);
  fill($("#empty"));
  $("#sheet").classList.remove("is-empty");
  closeZoom();
  glance.hide();
  grid.lines = { doubted: 2, similar: 1, "set-aside": 1 }[page.source.kind] ?? 0;
  grid.show(page.photos);
  grid.mark(marks);
  if (!document.activeElement.matches("input")) grid.root.focus({ focusVisible: false });
  loadLikely(page.photos).then((loaded) => loaded && (showActions(), showLikely()));
}

function marks(photo) {
  const edit = page.edits[photo.id];
  if (edit?.skip) return { state: "skipped", pills: el("span.pill", {}, icon("skip"), "Skipped") };
  if (edit) return { state: "edited", pills: labelPill(edit.label) };
  const guessed = photo.guess !== null && photo.guess !== (photo.answer?.label ?? suggestion(page));
  if (page.source.kind === "browse") return { state: "", pills: [] };
  return { state: "", pills: [photo.answer && labelPill(photo.answer.label), guessed && guessPill(photo.guess)] };
}

/** The zoom hides the heading, so it also shows what the heading says of every photo. */
function pills(photo) {
  if (page.edits[photo.id]) return marks(photo).pills;
  const guessed = photo.guess !== null && photo.guess !== photo.answer?.label;
  return [photo.answer && labelPill(photo.answer.label), guessed && guessPill(photo.guess)];
}

/** What a correction applies to: the photo in the zoom, the chosen ones, or all that have none. */
function targets() {
  if (zoomed()) return [zoomed()];
  if (grid.chosen.length) return grid.chosen;
  const rest = page.photos.filter((photo) => !page.edits[photo.id]);
  return rest.length ? rest : page.photos;
}

function describeTargets() {
  const count = targets().length;
  if (grid.selected.size && !zoomed()) return `${number(count)} selected`;
  if (count === 1) return zoomed() || grid.chosen.length || page.photos.length === 1 ? "This photo" : "The other one";
  return `${count === page.photos.length ? "All" : "The other"} ${number(count)}`;
}

/** The likely classes of the targets. A whole page of mixed photos has none worth offering. */
function offered() {
  const isMixed = hasLabels() || page.source.kind === "set-aside";
  return isMixed && !zoomed() && !grid.chosen.length && page.photos.length > 1 ? [] : likelyFor(targets());
}

const chipsChanged = changeDetector();
const hasLabels = () => ["browse", "doubted"].includes(page.source.kind);

function showActions() {
  if (!page) return;
  if (page.photos.length && !grid.loading && !glance.visible) {
    glance.show();
    fetchAhead(page, grid); // not earlier, or its thumbnails would hold up this page's
  }
  const likely = offered(), count = page.photos.filter((photo) => outcome(page, photo)).length;
  if (chipsChanged(likely)) {
    fill($("#likely"), likely.map(([name, chance], rank) =>
      el("button.chip", { type: "button", title: name, onclick: () => answer(name) },
        key(rank + 1), el("bdi", {}, name), el("span.chance", {}, percent(chance)))));
  }
  setText($("#targets"), page.photos.length ? describeTargets() : "");
  document.body.classList.toggle("digit-names", digitsStartNames(namesIn(page)));
  $("#deselect").hidden = !grid.selected.size;
  $("#sheet [data-action=skip]").disabled = $("#zoom [data-action=skip]").disabled = hasLabels();
  $("#confirm").ariaDisabled = String(!glance.visible);
  const naming = targets().length === 1 ? "Name this" : "Name these";
  setText($("#confirm-text"), needsName() ? naming : count ? `Confirm ${number(count)}` : "Next page");
}

/** Selected photos are mostly the odd ones, so they must not be confirmed along with the rest. */
const needsName = () => grid.selected.size > 0 ||
  (["label", "skipped"].includes(page.source.kind) && !page.photos.some((photo) => outcome(page, photo)));

function edit(change) {
  if (!page?.photos.length) return;
  correct(page, targets(), change);
  showEdits();
}

function showEdits() {
  keepDraft(page);
  grid.mark(marks);
  if (zoomed()) showMarks();
  else grid.root.focus(); // so that Enter confirms, whichever button was pressed
  grid.clear({ keepCursor: true });
}

const answer = (label) => edit({ label });

function zoom(index = page.photos.indexOf(targets()[0])) {
  if (!page.photos.length) return;
  openZoom({ photos: page.photos, likely: (photo) => likelyFor([photo]), pills, answer }, index);
}

function name(text = "") {
  if (!page.photos.length) return;
  const title = `Name ${grid.selected.size && !zoomed() ? "the " : ""}${describeTargets().toLowerCase()}`;
  pickClass(title, { text, extra: namesIn(page), likely: offered() }, answer);
}

/** 0 is "none of these" and the others choose a likely class, unless the digit may begin a name. */
function digit(value, isForced) {
  const [label] = offered()[value - 1] ?? [], isCommand = isForced || !digitsStartNames(namesIn(page));
  const hasClasses = status.classes.length || namesIn(page).length;
  if (isCommand && label) answer(label);
  else if (isCommand && value === 0 && (isForced || hasClasses)) answer(null);
  else if (!isForced) name(String(value));
}

function confirm() {
  if (!page.photos.length || needsName()) return name();
  if (!glance.allows()) return toast("Not confirmed: these photos have only just appeared.");
  toast("");
  const answers = [], skipped = [];
  for (const photo of page.photos) {
    const result = grid.isBroken(photo) ? { skip: true } : outcome(page, photo);
    if (result?.skip) skipped.push(photo.id);
    else if (result) answers.push({ photo: photo.id, label: result.label });
  }
  if (answers.length || skipped.length) {
    const request = send({ since: page.step, answers, skipped });
    remember({ kind: "page", text: plural(answers.length + skipped.length, "answer"), request, page });
    dropFromDrafts(page.photos.filter((photo) => outcome(page, photo)));
  }
  openSheet(following(page), takeAhead(page, grid));
}

function undo() {
  if (!page.earlier.length) return undoSaved();
  page.edits = page.earlier.pop();
  showEdits();
}

function resize(change) {
  grid.resize(change);
  if (hasEdits(page)) toast("The size changes with the next page.");
  else reload();
}

/** What the buttons and the keys do. */
export const actions = {
  confirm, undo, name, digit,
  zoom: () => zoom(),
  none: () => answer(null),
  skip: () => hasLabels() || edit({ skip: true }),
  reset: () => targets().some((photo) => page.edits[photo.id]) && edit(undefined),
  similar: () => page.photos.length && navigate({ kind: "similar", photo: targets()[0], step: page.step }),
  deselect: () => (grid.clear(), grid.root.focus()),
  larger: () => resize(1),
  smaller: () => resize(-1),
};

const learnt = changeDetector(), reachable = changeDetector();

onStatus(() => {
  const reconnected = reachable(!failure) && !failure;
  if (!page || failure) return;
  if (reconnected) grid.reloadBroken();
  if (!page.photos.length) {
    if (!fetching) refill();
  } else if (glance.visible && ((!status.is_fitting && learnt(status.step)) || reconnected)) {
    fetchAhead(page, grid); // again, now that the model has learnt from the last page
  }
});
