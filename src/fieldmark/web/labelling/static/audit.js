// The audit's questions, one photo at a time. Nothing here may hint at the model's guess:
// classes are in alphabetical order, and examples are not chosen by the photo.

import { call, preload } from "./api.js";
import { showSummary } from "./audit-summary.js";
import { toast } from "./dialogs.js";
import { $, el, fill, number, setText } from "./dom.js";
import { dropFromDrafts } from "./drafts.js";
import { examplesOf } from "./examples.js";
import { Glance } from "./glance.js";
import { remember, undoSaved } from "./history.js";
import { digitsStartNames } from "./names.js";
import { send, unsaved } from "./outbox.js";
import { failure, onStatus, refreshStatus, status } from "./status.js";
import { Typeahead } from "./typeahead.js";
import { view } from "./viewer.js";

const AHEAD = 4; // photos that are drawn and loaded before their turn
const ROUND = 100; // answers between looks at the result, in an audit without a goal
const glance = new Glance(250);
let round = null; // {goal, step, queue, photo, answered, wasOver, isBroken} while questions are asked

const typeahead = new Typeahead($("#audit-field"), {
  onpick: (label) => answer({ label }),
  onactive: (name) => fill($("#audit-examples"),
    name !== null && [el("p", {}, `Your examples of ${name}`), examplesOf(name, { count: 3, size: "small" })]),
});

/** Show the summary, or ask about `photo` again after an undo. */
export function openAudit(photo, step) {
  if (photo) return begin(status.audit?.max_error ?? null, { step, queue: [photo] });
  closeAudit();
  showSummary();
  $("#audit").focus();
}

export function closeAudit() {
  round = null;
  $("#audit-summary").hidden = false;
  $("#audit-question").hidden = true;
}

const isOver = () => Boolean(status.audit?.passed || status.audit?.hopeless);
const isNumbered = () => status.classes.length <= 9 && !digitsStartNames();

async function begin(goal, given) {
  const mine = (round = { goal, queue: [], answered: new Set(), wasOver: true, ...given });
  if (!given) await draw().then(refreshStatus);
  if (round !== mine) return;
  if (!round.queue.length) return closeAudit();
  round.wasOver = isOver();
  $("#audit-summary").hidden = true;
  $("#audit-question").hidden = false;
  $("#audit-none kbd").hidden = digitsStartNames();
  ask();
}

/** Top up the queue. The server gives the same photos again until it has their answers. */
async function draw() {
  const mine = round;
  try {
    const count = AHEAD + 1 + unsaved().length;
    const { step, photos } = await call("audit", { count, max_error: mine.goal });
    if (round !== mine) return;
    const done = [...mine.answered, ...unsaved(), mine.photo?.id];
    Object.assign(mine, { step, queue: photos.filter((photo) => !done.includes(photo.id)) });
    dropFromDrafts(photos);
    preload(mine.queue, "full", { whole: true });
    if (!photos.length) toast("No photo is left to draw.");
  } catch (error) {
    toast(error.message);
  }
}

async function ask() {
  const mine = round;
  glance.hide();
  $("#audit-question").ariaBusy = "true";
  if (!mine.queue.length) await draw();
  if (round !== mine) return;
  const photo = (mine.photo = mine.queue.shift());
  if (!photo) return openAudit();
  mine.since = mine.step;
  typeahead.reset({ numbered: isNumbered() });
  if (matchMedia("(pointer: fine)").matches) typeahead.input.focus(); // a touch keyboard would hide the list
  showCount();
  draw();
  load(mine, photo);
}

async function load(mine, photo) {
  const loaded = await view($("#audit-viewer"), photo);
  if (round !== mine || mine.photo !== photo) return;
  mine.isBroken = !loaded;
  if (!loaded) fill($("#audit-viewer"), el("p.muted.absent", {}, `${photo.path} cannot be shown.`));
  $("#audit-question").ariaBusy = "false";
  glance.show();
}

function answer({ label, skip }) {
  if (!round?.photo || (round.isBroken && !skip) || !glance.allows()) return;
  const { photo, since, answered, goal } = round;
  const request = send({ since, answers: skip ? [] : [{ photo: photo.id, label }], skipped: skip ? [photo.id] : [] });
  remember({ kind: "audit", text: "an answer of the audit", request, photo });
  answered.add(photo.id);
  if (goal === null && answered.size === ROUND) openAudit();
  else ask();
}

function showCount() {
  const { answered = 0, needed } = status.audit ?? {};
  const [done, left] = round.goal === null ? [round.answered.size, ROUND - round.answered.size] : [answered, needed];
  setText($("#audit-count"), left ? `${number(done)} of about ${number(done + left)}` : `${number(done)} answered`);
  $("#audit-progress").value = left ? done / (done + left) : 1;
}

$("#audit-form").onsubmit = (event) => {
  event.preventDefault();
  if (!round) begin(Number($("#audit-error").value) || null);
};
$("#audit-none").onclick = () => answer({ label: null });
$("#audit-skip").onclick = () => answer({ skip: true });
$("#audit-undo").onclick = undoSaved;
$("#audit-pause").onclick = () => openAudit();

addEventListener("keydown", (event) => {
  if ($("#audit").hidden || $("dialog[open]") || typeahead.input.value) return;
  const { key, repeat } = event, row = isNumbered() && typeahead.rows[key - 1];
  let action;
  if (event.ctrlKey || event.metaKey) action = key === "z" && undoSaved;
  else if (!round) return;
  else if (row) action = () => answer({ label: row.name });
  else if (key === "0" && !digitsStartNames()) action = () => answer({ label: null });
  else if (key === "-") action = () => answer({ skip: true });
  else if (key === "Escape") action = () => openAudit();
  else if (/^[\p{L}\p{N}]$/u.test(key)) typeahead.input.focus();
  if (!action) return;
  event.preventDefault();
  if (!repeat) action();
});

onStatus(() => {
  if (!round?.photo) return;
  if (isOver() && !round.wasOver) return openAudit();
  round.wasOver = isOver();
  showCount();
  if (round.isBroken && !failure) load(round, round.photo);
});
