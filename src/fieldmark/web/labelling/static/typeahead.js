// A text field over a list of classes.

import { el, fill, icon, key, number, percent } from "./dom.js";
import { isLoose, search, tidy } from "./names.js";

const MAX_ROWS = 60;

export class Typeahead {
  /** `onpick` gets a name, and `onactive` the highlighted class, if any. */
  constructor(root, { onpick, onactive = () => {} }) {
    Object.assign(this, { onpick, onactive, rows: [], options: {} });
    this.input = el("input", {
      role: "combobox", ariaLabel: "Class name", ariaAutoComplete: "list", ariaExpanded: "true",
      placeholder: "Type a class name", maxLength: 200,
      autocomplete: "off", autocapitalize: "off", spellcheck: false,
      oninput: () => this.update(), onkeydown: (event) => this.#press(event),
    });
    this.list = el("div.options", { id: `${root.id}-list`, role: "listbox", ariaLabel: "Classes", tabIndex: -1 });
    this.rest = el("p.muted.rest");
    this.input.setAttribute("aria-controls", this.list.id);
    root.append(this.input, this.list, this.rest);
  }

  /**
   * likely: [name, probability] pairs to list first. extra: names that are not stored yet.
   * without: a name to leave out. create: whether a new name may be chosen.
   * numbered: whether digits choose among the first rows while nothing is typed.
   */
  reset({ text = "", ...options }) {
    this.options = options;
    this.input.value = text;
    this.update();
  }

  update() {
    const { likely = [], extra, without, create = true, numbered } = this.options;
    const typed = tidy(this.input.value), chances = new Map(likely);
    const found = search(typed, { likely: [...chances.keys()], extra }).filter((name) => name !== without);
    this.rows = found.slice(0, MAX_ROWS).map((name) => ({ name }));
    if (create && typed && found[0]?.toLowerCase() !== typed.toLowerCase()) {
      this.rows.splice(found.length && isLoose(typed, found[0]) ? 0 : MAX_ROWS, 0, { name: typed, fresh: true });
    }
    fill(this.list, this.rows.map(({ name, fresh }, index) =>
      el(`div.option${fresh ? ".fresh" : ""}`,
        { id: `${this.list.id}-${index}`, role: "option", onclick: () => this.onpick(name) },
        numbered && !typed && index < 9 && key(index + 1),
        fresh && [icon("plus"), el("span.muted", {}, "New class")],
        el("bdi", {}, name),
        chances.has(name) && el("span.chance", {}, percent(chances.get(name))))));
    const hidden = found.length - MAX_ROWS;
    if (hidden > 0) fill(this.rest, `Type to search ${number(hidden)} more.`);
    else fill(this.rest, !this.rows.length && (create ? "Type a name to make the first class." : "No class matches."));
    this.list.scrollTop = 0;
    this.#activate(typed ? 0 : -1); // a stray Enter on an empty field chooses nothing
  }

  #activate(index) {
    this.active = index;
    [...this.list.children].forEach((row, at) => (row.ariaSelected = String(at === index)));
    const row = this.list.children[index];
    this.input.setAttribute("aria-activedescendant", row?.id ?? "");
    row?.scrollIntoView({ block: "nearest" });
    this.onactive(row && !this.rows[index].fresh ? this.rows[index].name : null);
  }

  #press(event) {
    if (event.isComposing) return;
    const count = this.rows.length;
    if (event.key === "ArrowDown") this.#activate((this.active + 1) % count);
    else if (event.key === "ArrowUp") this.#activate((Math.max(this.active, 0) + count - 1) % count);
    else if (event.key !== "Enter") return;
    else if (this.rows[this.active] && !event.repeat) this.onpick(this.rows[this.active].name);
    event.preventDefault();
  }
}
