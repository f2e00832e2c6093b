// The type-ahead in a dialog.

import { dismissible } from "./dialogs.js";
import { $ } from "./dom.js";
import { Typeahead } from "./typeahead.js";

const dialog = dismissible($("#picker"));
let picked = null;

const typeahead = new Typeahead($("#picker-field"), {
  onpick(name) {
    dialog.close();
    picked(name); // at once: the "close" event comes after the next key of a quick typist
  },
});

/** Calls `onpick` with the chosen name, if one is chosen. See Typeahead.reset for the options. */
export function pickClass(title, options, onpick) {
  picked = onpick;
  $("#picker-title").textContent = title;
  dialog.showModal();
  typeahead.reset(options);
  typeahead.input.focus();
}
