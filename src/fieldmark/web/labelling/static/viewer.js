// One photo as large as it fits: whole, with its box drawn, and above the rest of its group.

import { photoUrl } from "./api.js";
import { button, el, fill } from "./dom.js";

/** Show a photo in `root`. Resolves to whether it could be loaded. */
export function view(root, photo) {
  const image = el("img", { alt: photo.path, draggable: false });
  const stage = el("div.stage", { onclick: (event) => magnify(root, event) }, image);
  const members = Array.from({ length: photo.count }, (_, index) =>
    button("", el("img", { src: photoUrl(photo, "small", { index }), alt: `Photo ${index + 1}`, loading: "lazy" }),
      () => choose(index)));
  function choose(index) {
    image.src = photoUrl(photo, "full", { index, whole: true });
    stage.classList.remove("magnified");
    members.forEach((member, at) => (member.ariaPressed = String(at === index)));
  }
  fill(root, stage, photo.count > 1 && el("div.members", { role: "group", ariaLabel: "Photos of the group" }, members));
  choose(0);
  return new Promise((resolve) => {
    image.onload = () => resolve(true);
    image.onerror = () => resolve(false);
  });
}

/** Switch between the whole photo and a close view around the pointer, or around the middle. */
export function magnify(root, pointer) {
  const stage = root.querySelector(".stage"), { left, top, width, height } = stage.getBoundingClientRect();
  const [x, y] = pointer ? [pointer.clientX - left, pointer.clientY - top] : [width / 2, height / 2];
  stage.classList.toggle("magnified");
  stage.scrollTo((x / width) * (stage.scrollWidth - width), (y / height) * (stage.scrollHeight - height));
}

/** Show the next or the previous photo of the group. */
export function stepInGroup(root, change) {
  const members = [...root.querySelectorAll(".members button")];
  const next = members[members.findIndex((member) => member.ariaPressed === "true") + change];
  next?.click();
  next?.scrollIntoView({ block: "nearest", inline: "nearest" });
}
