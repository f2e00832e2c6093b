// Photos in a grid that always fits its space, with a selection and a keyboard cursor.

import { photoUrl } from "./api.js";
import { el, fill, icon, plural } from "./dom.js";
import { browserStore } from "./storage.js";

const WIDTHS = [120, 160, 215, 290, 400]; // of a tile, in CSS pixels
const ASPECT = 4 / 3, GAP = 8, MAX_TILES = 96;
const LINE = 28; // the height of a pill under a photo

export class Grid {
  photos = [];
  selected = new Set(); // of indices
  cursor = null; // shown once the keyboard has moved it
  lines = 0; // of pills that get room under each photo; otherwise they lie on it
  #anchor = 0;
  #columns = 1;

  /** `onchange` follows the selection and the loading of photos. `onzoom` gets an index. */
  constructor(root, { onchange, onzoom }) {
    Object.assign(this, { root, onchange, onzoom });
    new ResizeObserver(() => this.#layOut()).observe(root);
  }

  get #level() {
    return browserStore.get("size", this.root.clientWidth < 600 ? 1 : 2);
  }

  /** Make the tiles of the next page larger (1) or smaller (-1). */
  resize(change) {
    browserStore.set("size", Math.max(0, Math.min(WIDTHS.length - 1, this.#level + change)));
  }

  /** How many photos fit. */
  get capacity() {
    const { clientWidth, clientHeight } = this.root, width = WIDTHS[this.#level];
    const columns = Math.max(1, Math.round(clientWidth / width - 0.2));
    const rows = Math.max(1, Math.round(clientHeight / (clientWidth / columns / ASPECT + LINE * this.lines)));
    return Math.min(MAX_TILES, columns * rows || 1);
  }

  /** The size of thumbnail that is sharp on a page of `count` photos. */
  sizeFor(count) {
    return this.#fit(count).width * Math.min(devicePixelRatio, 1.7) > 520 ? "large" : "medium";
  }

  show(photos) {
    this.photos = photos;
    const size = this.sizeFor(photos.length);
    fill(this.root, photos.map((photo, index) => this.#tile(photo, index, size)));
    this.#layOut();
    this.clear();
  }

  /** Put `marks(photo)` on each tile. */
  mark(marks) {
    this.photos.forEach((photo, index) => {
      const tile = this.root.children[index], { state, pills } = marks(photo);
      tile.dataset.state = state;
      fill(tile.querySelector(".marks"), pills);
    });
  }

  get loading() {
    return Boolean(this.root.querySelector(".loading"));
  }

  isBroken(photo) {
    return this.root.children[this.photos.indexOf(photo)].classList.contains("broken");
  }

  reloadBroken() {
    for (const tile of this.root.querySelectorAll(".broken")) {
      tile.classList.replace("broken", "loading");
      tile.querySelector("img").src += "";
    }
    this.onchange();
  }

  /** The selected photos, or else the one under the cursor, or else none. */
  get chosen() {
    const indices = this.selected.size ? [...this.selected].sort((a, b) => a - b) : [this.cursor];
    return indices.map((index) => this.photos[index]).filter(Boolean);
  }

  clear({ keepCursor = false } = {}) {
    this.selected.clear();
    if (!keepCursor) [this.cursor, this.#anchor] = [null, 0];
    this.#paint();
  }

  selectAll() {
    this.selected = new Set(this.photos.keys());
    this.#paint();
  }

  toggle(index = (this.cursor ??= this.#anchor)) {
    if (!this.selected.delete(index)) this.selected.add(index);
    this.#anchor = index;
    this.#paint();
  }

  /** Move the cursor by an arrow key, Home or End; with `extend`, select from the anchor to it. */
  move(key, extend) {
    const last = this.photos.length - 1, from = this.cursor ?? this.#anchor;
    const to = {
      ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last,
      ArrowUp: from - this.#columns, ArrowDown: from + this.#columns,
    }[key];
    const appears = this.cursor === null && !extend && key.startsWith("Arrow");
    this.cursor = appears || to < 0 ? from : Math.min(to, last);
    if (extend) {
      for (const index of between(this.#anchor, from)) this.selected.delete(index);
      for (const index of between(this.#anchor, this.cursor)) this.selected.add(index);
    } else this.#anchor = this.cursor;
    this.#paint();
  }

  #click(event, index) {
    this.cursor = null;
    if (event.target.closest(".magnify")) this.onzoom(index);
    else if (!event.shiftKey) this.toggle(index);
    else for (const each of between(this.#anchor, index)) this.selected.add(each);
    this.#paint();
  }

  #tile(photo, index, size) {
    const settle = (state) => () => {
      tile.classList.replace("loading", state);
      this.onchange();
    };
    const tile = el(`div.tile.loading${photo.count > 1 ? ".stack" : ""}`,
      {
        id: `photo-${photo.id}`, role: "option",
        onclick: (event) => this.#click(event, index), ondblclick: () => this.onzoom(index),
      },
      el("img", {
        src: photoUrl(photo, size), alt: photo.path, draggable: false,
        onload: settle("loaded"), onerror: settle("broken"),
      }),
      el("span.problem", {}, "Cannot be shown, so it will be skipped"),
      el("span.tick", {}, icon("check")),
      el("span.corner", {},
        photo.box && el("span.badge", { title: "A box cut from a photo" }, icon("box")),
        photo.count > 1 && el("span.badge", { title: `A group of ${plural(photo.count, "photo")}` },
          icon("stack"), String(photo.count)),
        el("span.badge.magnify", { title: "Zoom" }, icon("zoom"))),
      el("span.marks"));
    return tile;
  }

  #paint() {
    [...this.root.children].forEach((tile, index) => {
      tile.ariaSelected = String(this.selected.has(index));
      tile.classList.toggle("cursor", index === this.cursor);
    });
    this.root.setAttribute("aria-activedescendant", this.root.children[this.cursor]?.id ?? "");
    this.onchange();
  }

  /** The number of columns that shows `count` photos largest, and the size of a tile. */
  #fit(count) {
    const fits = Array.from({ length: Math.max(1, count) }, (_, index) => {
      const columns = index + 1, rows = Math.ceil(count / columns);
      const width = Math.min(560, (this.root.clientWidth + GAP) / columns - GAP);
      const height = Math.min(width, (this.root.clientHeight + GAP) / rows - GAP - LINE * this.lines);
      return { columns, width: Math.min(width, height * 1.8), height, score: Math.min(width, height * ASPECT) };
    });
    return fits.reduce((best, each) => (each.score > best.score ? each : best));
  }

  #layOut() {
    const { columns, width, height } = this.#fit(this.photos.length);
    this.#columns = columns;
    this.root.style.gridTemplateColumns = `repeat(${columns}, ${width}px)`;
    this.root.style.gridAutoRows = `${height + LINE * this.lines}px`;
    this.root.style.setProperty("--caption", `${LINE * this.lines}px`);
  }
}

const between = (a, b) => Array.from({ length: Math.abs(a - b) + 1 }, (_, index) => Math.min(a, b) + index);
