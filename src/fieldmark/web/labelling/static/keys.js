// The keyboard of the grid and the zoom. Letters start a class name, so no command is a letter.

import { findClass } from "./classes.js";
import { $ } from "./dom.js";
import { actions, currentSource, grid } from "./sheet.js";
import { zoomed, zoomKeys } from "./zoom.js";

const ANYWHERE = {
  "-": actions.skip,
  Delete: actions.skip,
  Backspace: actions.reset,
  ".": actions.similar,
  "/": () => actions.name(),
};
const IN_GRID = {
  Enter: actions.confirm,
  " ": () => grid.toggle(),
  Escape: actions.deselect,
  "+": actions.zoom,
  "=": actions.zoom,
  ",": findClass,
  "[": actions.smaller,
  "]": actions.larger,
};
const isMove = (key) => /^(Arrow|Home$|End$)/.test(key);

/** The action for a key, if there is one. */
function actionFor(event) {
  const { key, target } = event;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) { // Ctrl with Alt is AltGr, which types
    if (key === "z") return actions.undo;
    return key === "a" && !zoomed() && (() => grid.selectAll());
  }
  if (["Enter", " "].includes(key) && target.closest("button, a, summary")) return null;
  if (isMove(key) && event.altKey) return null; // the browser's back and forward
  if (isMove(key) && !zoomed()) return () => (grid.root.focus(), grid.move(key, event.shiftKey));
  if (/^\d$/.test(key)) return () => actions.digit(Number(key), event.altKey);
  // On a Mac, Option with a digit types a symbol, which on some keyboards is a bracket.
  const digit = event.altKey && !event.ctrlKey && /^Digit([0-5])$/.exec(event.code);
  if (digit && !"[]".includes(key)) return () => actions.digit(Number(digit[1]), true);
  const command = ANYWHERE[key] ?? (zoomed() ? zoomKeys : IN_GRID)[key];
  return command ?? (/^[\p{L}\p{N}]$/u.test(key) && (() => actions.name(key)));
}

addEventListener("keydown", (event) => {
  const { key, target, repeat } = event;
  if (event.defaultPrevented || target.matches("input, select")) return;
  if (repeat && key === "Enter") return event.preventDefault(); // nor may it press a button again
  if ($("dialog[open]:not(#zoom)")) return;
  if (key === "?") return $("#help").showModal();
  if (!currentSource()) return;
  if (["Dead", "Process"].includes(key)) return actions.name(); // an accent or an input method
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  if (!repeat || isMove(key)) action();
});
