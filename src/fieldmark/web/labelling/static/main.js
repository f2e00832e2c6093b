// Starts the page, and switches between its views.

import { useFolder } from "./api.js";
import { closeAudit, openAudit } from "./audit.js";
import { connectClasses } from "./classes.js";
import { dismissible } from "./dialogs.js";
import { $ } from "./dom.js";
import { keepDraft } from "./drafts.js";
import "./finish.js";
import "./header.js";
import { loadHistory, onUndo } from "./history.js";
import "./keys.js";
import { resume } from "./outbox.js";
import { actions, closeSheet, connect, followRename, openSheet, reload } from "./sheet.js";
import { onStatus, poll, refreshStatus, status } from "./status.js";

const REVIEWS = ["doubted", "set-aside"];

function showView(view) {
  if (location.hash !== `#${view}`) history.pushState(null, "", `#${view}`);
  document.body.dataset.view = view;
  for (const link of $("nav").children) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  $("#sheet").hidden = !["label", "review"].includes(view);
  $("#audit").hidden = view !== "audit";
  $("#finish").hidden = view !== "finish";
  closeSheet();
  closeAudit();
}

function open(source, page) {
  const isReview = REVIEWS.includes(source.kind);
  showView(isReview ? "review" : "label");
  $("#reviews").hidden = !isReview;
  $("#back").hidden = isReview || (source.kind === "label" && !source.label);
  for (const each of $("#reviews").children) each.ariaPressed = String(each.dataset.kind === source.kind);
  openSheet(source, page);
}

function route() {
  const view = location.hash.slice(1);
  if (view === "review") return open({ kind: status.to_review ? "set-aside" : "doubted" });
  if (view !== "audit" && view !== "finish") return open({ kind: "label" });
  showView(view);
  if (view === "audit") openAudit();
  else $("#finish").focus();
}

function start() {
  useFolder(status.id);
  document.title = `${status.out.split(/[/\\]/).at(-1)} · fieldmark`;
  loadHistory();
  resume();
  if (!location.hash) history.replaceState(null, "", "#label");
  addEventListener("hashchange", route);
  route();
}

connect(open);
connectClasses(open);
onUndo("page", ({ page }, step) => {
  page.step = step;
  keepDraft(page);
  open(page.source, page);
});
onUndo("class", ({ source, target }) => (source ? followRename(target, source) : reload()));
onUndo("audit", ({ photo }, step) => {
  showView("audit");
  openAudit(photo, step);
});

document.addEventListener("click", ({ target }) => {
  const { action, kind } = target.closest("[data-action], [data-kind]")?.dataset ?? {};
  if (action && !target.closest("dialog")) $("#grid").focus(); // so that Enter goes on confirming
  if (action) actions[action]();
  if (kind) open({ kind });
});
$("#open-help").onclick = () => $("#help").showModal();
dismissible($("#help"));

let started = false;
onStatus(() => {
  if (started || !status) return;
  started = true;
  start();
});
refreshStatus().finally(poll);
