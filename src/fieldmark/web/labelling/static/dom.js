// Building elements. Strings always become text nodes, so a name can never be markup.

export const $ = (selector) => document.querySelector(selector);

/** el("button.quiet", {onclick}, "Text", child): a tag with classes, properties and children. */
export function el(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  if (classes.length) element.classList.add(...classes);
  return fill(element, ...children);
}

/** Replace the children, leaving out those that are false or missing. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
  return element;
}

export const button = (style, text, onclick) => el(`button${style}`, { type: "button", onclick }, text);
export const link = (style, text, view) => el(`a.button${style}`, { href: `#${view}` }, text);
export const icon = (name) => el(`span.icon.i-${name}`, { ariaHidden: "true" });
export const key = (text) => el("kbd.digit", { ariaHidden: "true" }, String(text));

/** A person's label; null is "none of these". */
export const labelPill = (name) =>
  el(`span.pill.person${name === null ? ".none" : ""}`, { title: name ?? "" },
    icon(name === null ? "none" : "check"), el("bdi", {}, name ?? "None of these"));

/** The model's guess. */
export const guessPill = (name) =>
  el("span.pill.guess", { title: `The model's guess: ${name}` }, el("bdi", {}, name), "?");

export const number = (value) => value.toLocaleString("en");
export const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const rate = (share) => `${Number((100 * share).toFixed(2))}%`;

/** Select an error rate, which a script may have set to one that is not on offer. */
export function chooseRate(select, share) {
  if (![...select.options].some(({ value }) => value === String(share))) select.add(new Option(rate(share), share));
  select.value = share;
}

/** Change a text only if it differs, since screen readers announce every change. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** A function that tells whether its argument differs from the last one. */
export function changeDetector() {
  let last;
  return (value) => last !== (last = JSON.stringify(value));
}
