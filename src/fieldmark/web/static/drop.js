// Class and file names reach the page only as text, never as markup.
const TIMEOUT_SECONDS = 90; // the server itself allows 60 for the upload
const results = document.querySelector(".results");
const waiting = []; // each a file and its card; the first is being sent
const failed = []; // those for which another try may help

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function doubt({ unknown, candidates, confidence }) {
  if (unknown) return "This may be none of the classes. The percentages only compare them.";
  if (candidates.length === 0) return "Not sure: no class is likely enough.";
  if (candidates.length === 1) {
    return confidence < 0.5 ? "Not sure: this is more likely wrong than right." : null;
  }
  const more = candidates.length > 5 ? ", and " + (candidates.length - 5) + " more" : "";
  return "Not sure: it could be " + candidates.slice(0, 5).join(", ") + more + ".";
}

async function ask(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    return { error: "Cannot read this. Drop photos, not their folder." };
  }
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), 1000 * TIMEOUT_SECONDS);
  let response;
  try {
    response = await fetch("predict?evidence=true", {
      method: "POST",
      headers: { "Content-Type": "application/octet-stream" },
      body: file,
      signal: timeout.signal,
    });
    return { ...(await response.json()), mayRetry: response.status === 408 || response.status >= 500 };
  } catch {
    const timedOut = timeout.signal.aborted;
    let error = "Cannot reach the server. Check that it is running.";
    if (response && !response.ok) error = `The server or a proxy answered with status ${response.status}.`;
    if (timedOut) error = `The server has not answered for ${TIMEOUT_SECONDS} seconds.`;
    return { error, mayRetry: true, timedOut };
  } finally {
    clearTimeout(timer);
  }
}

// Empties a photo's card, and returns the part for its text.
function reset({ file, card }) {
  card.replaceChildren();
  const text = add(card, "div");
  add(text, "p", { className: "file", textContent: file.name });
  return text;
}

function show(photo, answer) {
  const text = reset(photo);
  if (answer.error) {
    add(text, "p", { className: "failure", textContent: answer.error });
    if (answer.mayRetry) {
      failed.push(photo);
      add(text, "button", { textContent: "Try again", onclick: () => enqueue(failed.splice(0)) });
    }
    return;
  }
  photo.card.classList.toggle("unknown", answer.unknown);
  add(text, "h2", { textContent: answer.unknown ? "Unknown" : answer.label });
  if (doubt(answer)) add(text, "p", { className: "doubt", textContent: doubt(answer) });
  text.append(document.querySelector("#caveat")?.content.cloneNode(true) ?? "");
  for (const { label, confidence } of answer.top) {
    const row = add(text, "div", { className: "guess" });
    add(row, "span", { textContent: label });
    add(row, "span", { textContent: (100 * confidence).toFixed(1) + "%" });
    add(row, "progress", { value: confidence });
  }
  const captions = { photo: "What the model sees", evidence: "Where the evidence lies" };
  for (const [key, caption] of Object.entries(captions)) {
    if (!answer[key]) continue;
    const figure = add(photo.card, "figure");
    add(figure, "img", { src: answer[key], alt: caption });
    add(figure, "figcaption", { textContent: caption });
  }
}

function showCount() {
  const total = results.children.length;
  const labelled = results.querySelectorAll("h2").length;
  document.querySelector(".count").textContent = total ? `${labelled} of ${total} answered` : "";
}

async function enqueue(photos) {
  const isSending = waiting.length > 0;
  for (const photo of photos) {
    add(reset(photo), "p", { textContent: "Waiting…" });
    waiting.push(photo);
  }
  showCount();
  while (!isSending && waiting.length) {
    const answer = await ask(waiting[0].file);
    // After a timeout the others fail too, since each would wait as long.
    for (const photo of waiting.splice(0, answer.timedOut ? Infinity : 1)) show(photo, answer);
    showCount();
  }
}

function receive(files) {
  const cards = document.createDocumentFragment();
  const photos = Array.from(files, (file) => ({ file, card: add(cards, "article") }));
  results.prepend(cards);
  enqueue(photos);
}

document.addEventListener("change", ({ target }) => {
  receive(target.files);
  target.value = ""; // so that the same file can be chosen again
});
// Left to itself, the browser would leave the page to show the file.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  receive(event.dataTransfer.files);
});
