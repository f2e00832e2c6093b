// Training and sorting, which run on the server.

import { call } from "./api.js";
import { $, button, changeDetector, chooseRate, el, fill, number, plural, setText } from "./dom.js";
import { settled } from "./outbox.js";
import { onStatus, refreshStatus, status } from "./status.js";

const changed = changeDetector(), goalChanged = changeDetector();
const panel = (kind) => $(`#${kind} .job`);

async function start(kind, options) {
  try {
    if (!(await settled())) throw new Error("That has to wait until your answers are saved.");
    await call(kind, options);
    changed(null);
    await refreshStatus();
  } catch (error) {
    fill(panel(kind), el("p.failed", {}, error.message));
  }
}

function showJob({ kind, state, description, done, total, message, notes }) {
  if (!kind) return;
  if (changed([kind, state, notes])) { // and not for mere progress, so that Cancel keeps the focus
    const cancel = button("", "Cancel", () => call("cancel", {}).then(refreshStatus, refreshStatus));
    fill(panel(kind),
      state === "running"
        ? [el("div.row", {}, el("span.doing", { ariaLive: "off" }), cancel), el("progress", { ariaLabel: "Progress" })]
        : el(`p.${state}`, {}, message),
      notes.map((note) => el("p.muted", {}, note)));
    panel(kind).scrollIntoView({ block: "nearest" });
  }
  if (state !== "running" || !$(`#${kind} .doing`)) return;
  setText($(`#${kind} .doing`), total ? `${description}: ${number(done)} of ${number(total)}` : description);
  $(`#${kind} progress`).value = total ? done / total : 0;
}

onStatus(() => {
  if (!status) return;
  const { labelled, classes, out, audit, job } = status;
  const used = classes.filter(([, count]) => count).length;
  setText($("#finish-summary"), used < 2
    ? "Label photos of at least two classes first."
    : `${plural(labelled, "label")} in ${plural(used, "class", "classes")} are saved in ${out}, as labels.csv.`);
  if (goalChanged(audit?.max_error) && audit?.max_error) chooseRate($("#sort-error"), audit.max_error);
  for (const each of document.querySelectorAll("#finish .primary")) each.disabled = used < 2 || job.state === "running";
  showJob(job);
});

$("#train").onsubmit = (event) => {
  event.preventDefault();
  start("train", { budget: event.target.budget.value });
};
$("#sort").onsubmit = (event) => {
  event.preventDefault();
  start("sort", { max_error: Number($("#sort-error").value), link: Boolean(event.target.link.value) });
};
