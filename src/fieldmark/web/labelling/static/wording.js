// What a page says above its photos, and in their place when there are none.

import { photoUrl } from "./api.js";
import { emptyState } from "./dialogs.js";
import { button, el, guessPill, icon, labelPill, link, number, plural } from "./dom.js";
import { examplesOf } from "./examples.js";
import { suggestion } from "./page.js";
import { status } from "./status.js";

const reference = (caption, pictures) =>
  el("figure.reference", {}, el("figcaption", {}, icon("check"), caption), pictures);
const examples = (label) => reference("Your examples", examplesOf(label, { count: 4, size: "small" }));

/** {title, hint, aside} */
export function heading(page) {
  const { kind, label, photo } = page.source, suggested = suggestion(page);
  if (suggested !== null) {
    return {
      title: [el("span.lead", {}, page.photos.length === 1 ? "Is this" : "Are these all"), guessPill(suggested)],
      hint: "Select the odd ones and name them. Then confirm the page.",
      aside: examples(suggested),
    };
  }
  const group = page.photos.some((each) => each.guess !== null)
    ? { title: "Are these guesses right?", hint: "Confirming takes the model's guesses, unless you correct them." }
    : { title: "What are these?", hint: "Select those of one kind and name them. With none selected, all get the name." };
  return {
    label: () => group,
    skipped: () => group,
    similar: () => ({
      title: "Similar photos",
      hint: "Select those that belong together and name them. The rest stay as they are.",
      aside: el("figure.reference", {}, el("figcaption", {}, "Similar to"),
        el("span.examples", {}, el("img", { src: photoUrl(photo, "small"), alt: photo.path }))),
    }),
    browse: () => ({
      title: [el("span.lead", {}, "Labelled"), labelPill(label)],
      hint: "These labels are saved. Correct any that are wrong.",
    }),
    doubted: () => ({
      title: "Labels that the model doubts",
      hint: "Your label is green. Confirming keeps it, unless you correct it.",
    }),
    "set-aside": () => ({
      title: "Photos set aside for review",
      hint: "The model was not sure of these. Confirming takes its guesses, unless you correct them.",
    }),
  }[kind]();
}

/** `open` shows another source. */
export function nothingLeft(source, open) {
  const onward = button(".primary", "Go on labelling", () => open({ kind: "label" }));
  if (source.kind === "doubted") {
    return emptyState("No label is in doubt", "The model has no quarrel with your labels. Look again once there are more.", onward);
  }
  if (source.kind === "set-aside") {
    return emptyState("Nothing is set aside", "Photos that sorting or predict --max-error could not accept appear here.", onward);
  }
  if (source.kind !== "label" || source.label) {
    const text = source.kind === "label" ? "The model sees no other photo of this class." : "There are no more photos here.";
    return emptyState("That is all of them", text, onward);
  }
  if (status.error) return emptyState("The photos could not be prepared", status.error);
  const left = status.total - status.labelled - status.none - status.skipped;
  if (status.is_encoding || left > (status.audit?.waiting ?? 0)) {
    const state = emptyState("Choosing what to ask", `${number(status.encoded)} of ${plural(status.total, "photo")} prepared so far.`);
    state.prepend(el("span.spinner"));
    return state;
  }
  if (!status.total) return emptyState("There is no photo to label", "None of the files could be read.");
  if (left > 0) {
    return emptyState("The rest is up to the audit", "The photos that are left were drawn for it.", link(".primary", "Go to the audit", "audit"));
  }
  return emptyState(status.skipped ? "Only skipped photos are left" : "Every photo has its answer",
    `You have labelled ${plural(status.labelled, "photo")} in ${plural(status.classes.length, "class", "classes")}.`,
    status.skipped > 0 && button("", `Show ${number(status.skipped)} skipped`, () => open({ kind: "skipped" })),
    link("", "Review the labels", "review"), link(".primary", "Train a model", "finish"));
}
