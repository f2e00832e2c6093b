// The list of classes, where they are added, renamed, merged and looked through.

import { call } from "./api.js";
import { ask, dismissible, toast } from "./dialogs.js";
import { $, button, changeDetector, el, fill, icon, number, plural, setText } from "./dom.js";
import { remember } from "./history.js";
import { search, tidy } from "./names.js";
import { settled } from "./outbox.js";
import { pickClass } from "./picker.js";
import { followRename } from "./sheet.js";
import { onStatus, refreshStatus, status } from "./status.js";

const MAX_ROWS = 300;
const menu = dismissible($("#class-menu")), filter = $("#class-filter");
const changed = changeDetector();
let navigate;

export function connectClasses(open) {
  navigate = (source) => {
    menu.close();
    showDrawer(false);
    filter.blur(); // or the keys that are meant for the photos would go there
    open(source);
  };
}

/** In a narrow window the list is a drawer. */
function showDrawer(open) {
  document.body.classList.toggle("drawer", open);
  $("#open-classes").ariaExpanded = String(open);
}

export function findClass() {
  showDrawer(true);
  filter.focus();
  filter.select();
}

function render() {
  if (!status || !changed([status.classes, status.none, status.skipped, filter.value])) return;
  const counts = new Map(status.classes), typed = tidy(filter.value), found = search(typed);
  const most = status.classes.reduce((largest, [, count]) => Math.max(largest, count), 1);
  const row = (name, count, onclick, style = "") => {
    const line = button(`.class${style}`, [el("bdi", {}, name), el("span.count", {}, number(count))], onclick);
    line.style.setProperty("--share", count / most);
    return el("li", { title: name }, line);
  };
  const focused = document.activeElement.closest("#class-list li")?.title;
  setText($("#class-count"), counts.size ? number(counts.size) : "");
  fill($("#class-list"),
    found.slice(0, MAX_ROWS).map((name) => row(name, counts.get(name), () => openMenu(name))),
    found.length > MAX_ROWS && el("li.muted.note", {}, `Type to search ${number(found.length - MAX_ROWS)} more.`),
    typed && !counts.has(typed) && el("li", {}, button(".class.add", [icon("plus"), el("bdi", {}, `Add ${typed}`)], add)),
    !typed && !counts.size && el("li.muted.note", {}, "Classes appear here as you name photos."),
    !typed && status.none > 0 && row("None of these", status.none, () => navigate({ kind: "browse", label: null }), ".other"),
    !typed && status.skipped > 0 && row("Skipped", status.skipped, () => navigate({ kind: "skipped" }), ".other"));
  [...$("#class-list").children].find((line) => line.title === focused)?.firstChild.focus();
}

async function change(route, body, text) {
  try {
    if (!(await settled())) throw new Error("That has to wait until your answers are saved.");
    const { steps } = await call(route, body);
    remember({ kind: "class", text, steps, ...(route === "rename-class" && body) });
    filter.value = "";
    await refreshStatus();
    if (body.source) followRename(body.source, body.target);
    toast(`Saved: ${text}.`);
  } catch (error) {
    toast(error.message);
  }
}

function add() {
  const name = tidy(filter.value);
  change("add-class", { name }, `the new class ${name}`);
}

async function merge(source, target) {
  const count = plural(new Map(status.classes).get(source), "photo");
  const choice = await ask("Merge two classes",
    `${source} (${count}) becomes part of ${target}. Undo takes this back.`, ["Cancel", "Merge"]);
  if (choice === 1) change("merge-classes", { source, target }, `merging ${source} into ${target}`);
}

function openMenu(source) {
  const counts = new Map(status.classes), field = $("#class-name");
  fill($("#class-title"), el("bdi", {}, source));
  fill($("#class-summary"), plural(counts.get(source), "labelled photo"));
  field.value = source;
  $("#class-browse").disabled = !counts.get(source);
  $("#class-merge").disabled = counts.size < 2;
  $("#class-browse").onclick = () => navigate({ kind: "browse", label: source });
  $("#class-more").onclick = () => navigate({ kind: "label", label: source });
  $("#class-merge").onclick = () => {
    menu.close();
    pickClass(`Merge ${source} into`, { without: source, create: false }, (target) => merge(source, target));
  };
  $("#class-rename").onsubmit = (event) => {
    event.preventDefault();
    menu.close();
    const target = tidy(field.value);
    if (!target || target === source) return;
    if (counts.has(target)) merge(source, target);
    else change("rename-class", { source, target }, `renaming ${source} to ${target}`);
  };
  menu.showModal();
}

filter.oninput = render;
filter.addEventListener("keydown", ({ key, repeat, isComposing }) => {
  // The first row is the best match, and adds a class only if nothing matches.
  if (key === "Enter" && !repeat && !isComposing && tidy(filter.value)) $("#class-list button").click();
});
$("#open-classes").onclick = () => {
  showDrawer(!document.body.classList.contains("drawer"));
  $("#classes").focus();
};
$("#scrim").onclick = () => showDrawer(false);
$("#classes").addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  showDrawer(false);
  $("#grid").focus();
});
onStatus(render);
