// Progress, whether everything is saved, and what is wrong.

import { dismissible } from "./dialogs.js";
import { $, el, fill, number, plural, setText } from "./dom.js";
import * as outbox from "./outbox.js";
import { failure, onStatus, status } from "./status.js";

const problems = dismissible($("#problems"));
let hasSaved = false;

function showProgress() {
  const { total, labelled, none, encoded, is_encoding, unreadable, missing, to_review, job } = status;
  const answered = labelled + none, faulty = unreadable.count + missing.count;
  setText($("#progress"), `${number(answered)} of ${number(total)} answered`);
  setText($("#encoding"), is_encoding ? `${number(encoded)} prepared` : "");
  $("#meter").style.setProperty("--labelled", answered / (total || 1));
  $("#meter").style.setProperty("--encoded", is_encoding ? encoded / (total || 1) : 0);
  $("#open-problems").hidden = !faulty;
  setText($("#problem-count"), number(faulty));
  setText($("#to-review"), to_review ? number(to_review) : "");
  $("#job-running").hidden = job.state !== "running";
}

function showSaving() {
  const waiting = outbox.unsaved().length, error = failure ?? outbox.failure;
  const state = waiting ? (error ? "unsaved" : "saving") : hasSaved ? "saved" : "";
  $("#saving").dataset.state = state;
  setText($("#saving"), { unsaved: "Not saved", saving: "Saving", saved: "Saved", "": "" }[state]);
  const kept = waiting ? ` This browser keeps ${plural(waiting, "unsaved answer")} and goes on trying.` : "";
  const stopped = status?.error ? `Preparing the photos has stopped. ${status.error}` : "";
  setText($("#banner"), error && !error.refused ? error.message + (kept || " Trying again.") : stopped);
}

$("#open-problems").onclick = () => {
  const section = (title, advice, { count, first }) => count > 0 && el("section", {},
    el("h3", {}, `${number(count)} ${title}`), el("p.muted", {}, advice),
    el("ul", {}, first.map((line) => el("li", {}, line)),
      count > first.length && el("li.muted", {}, `and ${number(count - first.length)} more`)));
  fill($("#problem-list"),
    section("cannot be read", "They are not offered for labelling.", status.unreadable),
    section("labelled but missing", "Their labels are kept, and return with the photos.", status.missing));
  problems.showModal();
};

onStatus(() => {
  if (status) showProgress();
  showSaving();
});
outbox.onOutbox((_, steps) => {
  if (steps) hasSaved = steps.length > 0;
  showSaving();
});
addEventListener("beforeunload", (event) => outbox.unsaved().length && event.preventDefault());
