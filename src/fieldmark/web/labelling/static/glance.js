// Keeps a doubled or hammered key from answering photos that nobody has seen.

export class Glance {
  #since = Infinity;

  /** `ms` is the time that photos must have been visible, with no attempt to answer. */
  constructor(ms) {
    this.ms = ms;
  }

  hide() {
    this.#since = Infinity;
  }

  show() {
    if (!this.visible) this.#since = performance.now();
  }

  get visible() {
    return this.#since < Infinity;
  }

  /** Whether an answer counts now. One that comes too soon starts the wait again. */
  allows() {
    if (performance.now() - this.#since >= this.ms) return true;
    if (this.visible) this.#since = performance.now();
    return false;
  }
}
