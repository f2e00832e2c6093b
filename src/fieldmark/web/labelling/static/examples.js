// Small pictures of what people have labelled as a class.

import { call, photoUrl } from "./api.js";
import { el, fill } from "./dom.js";

/** An element that fills itself. With `near`, it shows the examples most like that photo. */
export function examplesOf(label, { count, size, near }) {
  const strip = el("span.examples");
  call("examples", { label, count, near: near?.id }).then(({ photos }) => {
    const others = photos.filter((photo) => photo.id !== near?.id);
    fill(strip, others.map((photo) => el("img", { src: photoUrl(photo, size), alt: `Labelled ${label}` })));
    strip.classList.toggle("none", !others.length);
  }, () => {}); // the banner already says that the server is away
  return strip;
}
