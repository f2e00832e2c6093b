// Finding classes by what is typed.

import { changeDetector } from "./dom.js";
import { status } from "./status.js";

const collator = new Intl.Collator(undefined, { numeric: true });
const changed = changeDetector();
let index = [];

/** Without case, accents and punctuation: "black foot" finds "001.Black_footed". */
const fold = (text) =>
  text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_.\-/]+/g, " ").trim();

/** As the server spells a name. */
export const tidy = (text) => text.normalize("NFC").trim().replace(/\s+/g, " ");

/** Every class in alphabetical order, as {name, folded}. */
function classes() {
  const names = status.classes.map(([name]) => name);
  if (changed(names)) index = names.sort(collator.compare).map((name) => ({ name, folded: fold(name) }));
  return index;
}

/** Then a digit has to begin a name, and cannot be a command. */
export const digitsStartNames = (extra = []) =>
  [...status.classes.map(([name]) => name), ...extra].some((name) => /^\d/.test(name));

/**
 * Whether the text is more likely another class's whole name than this one's abbreviation:
 * "2 euro" is neither "20 euro" nor "2 cent euro".
 */
export const isLoose = (typed, name) => looselyMatches(fold(typed), fold(name));

function looselyMatches(query, folded) {
  const numbers = (text) => text.match(/\d+/g) ?? [], words = query.split(" ");
  if (numbers(query).some((each) => !numbers(folded).includes(each))) return true;
  return !folded.includes(query) && words.every((word) => folded.split(" ").includes(word));
}

/**
 * The names that hold every typed word, best first: the very name, then the `likely` ones,
 * then by where the match starts, and loose matches last. `extra` names are not stored yet.
 */
export function search(typed, { likely = [], extra = [] } = {}) {
  const known = classes(), query = fold(typed), words = query.split(" "), exact = tidy(typed);
  const fresh = extra.filter((name) => !known.some((each) => each.name === name));
  const rank = ({ name, folded }) => {
    if (name === exact) return -2;
    if (query && folded === query) return -1;
    if (looselyMatches(query, folded)) return 4;
    if (likely.includes(name)) return likely.indexOf(name) / likely.length;
    if (folded.startsWith(query)) return 1;
    return words.every((word) => ` ${folded}`.includes(` ${word}`)) ? 2 : 3;
  };
  return [...fresh.map((name) => ({ name, folded: fold(name) })), ...known]
    .filter(({ folded }) => words.every((word) => folded.includes(word)))
    .map((each) => [rank(each), each.name])
    .sort((a, b) => a[0] - b[0])
    .map(([, name]) => name);
}
