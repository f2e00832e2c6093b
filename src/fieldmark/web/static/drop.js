// Class and file names reach the page only as text, never as markup.
const MAX_SHOWN = 200;
let queue = Promise.resolve(); // photos are sent one at a time

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function doubt({ unknown, candidates, confidence }) {
  if (unknown) return "Not sure: this may be none of the classes.";
  if (candidates.length === 0) return "Not sure: no class is likely enough.";
  if (candidates.length === 1) {
    return confidence < 0.5 ? "Not sure: this is more likely wrong than right." : null;
  }
  const more = candidates.length > 5 ? ", and " + (candidates.length - 5) + " more" : "";
  return "Not sure: it could be " + candidates.slice(0, 5).join(", ") + more + ".";
}

async function ask(file) {
  try {
    const headers = { "Content-Type": "application/octet-stream" };
    return await (await fetch("predict?evidence=true", { method: "POST", headers, body: file })).json();
  } catch {
    return { error: "Cannot send this. Check that it is a file, and that the server is running." };
  }
}

function show(card, text, answer) {
  if (answer.error) {
    add(text, "p", { className: "failure", textContent: answer.error });
    return;
  }
  add(text, "h2", { textContent: answer.label });
  if (doubt(answer)) add(text, "p", { className: "doubt", textContent: doubt(answer) });
  for (const { label, confidence } of answer.top) {
    const row = add(text, "div", { className: "guess" });
    add(row, "span", { textContent: label });
    add(row, "span", { textContent: (100 * confidence).toFixed(1) + "%" });
    add(row, "progress", { value: confidence });
  }
  const captions = { photo: "What the model sees", evidence: "Where the evidence lies" };
  for (const [key, caption] of Object.entries(captions)) {
    if (!answer[key]) continue;
    const figure = add(card, "figure");
    add(figure, "img", { src: answer[key], alt: caption });
    add(figure, "figcaption", { textContent: caption });
  }
}

document.addEventListener("change", ({ target }) => {
  const results = document.querySelector(".results");
  const cards = document.createDocumentFragment();
  for (const file of target.files) {
    const card = add(cards, "article");
    const text = add(card, "div");
    add(text, "p", { className: "file", textContent: file.name });
    const waiting = add(text, "p", { textContent: "Waiting…" });
    queue = queue.then(async () => {
      show(card, text, await ask(file));
      waiting.remove();
    });
  }
  const kept = Math.max(MAX_SHOWN, target.files.length);
  results.prepend(cards);
  while (results.children.length > kept) results.lastChild.remove();
  target.value = ""; // so that the same file can be chosen again
});
