// Calls to the server.

let folder = null; // the id of the folder of labels that this tab works on

export function useFolder(id) {
  folder = id;
}

export const storageKey = (name) => `fieldmark:${folder}:${name}`;

export class ApiError extends Error {
  constructor(status, { error, photos }) {
    super(error ?? "The server does not answer.");
    this.status = status; // 0 without an answer
    this.photos = photos; // those that another tab has answered, with status 409
  }

  /** Whether the request itself is at fault, so that sending it again cannot help. */
  get refused() {
    return [400, 409, 413].includes(this.status);
  }
}

export async function call(route, body) {
  const headers = { "Content-Type": "application/json", ...(folder && { "X-Labelling": folder }) };
  let response, reply;
  try {
    response = await fetch(`api/${route}`, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers,
      cache: "no-store",
      signal: AbortSignal.timeout(20_000),
    });
    reply = await response.json();
  } catch {
    throw new ApiError(response?.status ?? 0, {});
  }
  if (!response.ok) throw new ApiError(response.status, reply);
  return reply;
}

/** `index` counts the photos of a group; `whole` draws a box on its photo instead of cutting it out. */
export function photoUrl(photo, size, { index = 0, whole = false } = {}) {
  return `photos/${folder}/${photo.id}/${index}/${size}${whole && photo.box ? "?whole=true" : ""}`;
}

/** Bring pictures into the browser's cache. The elements keep them there while they are held. */
export async function preload(photos, size, options) {
  const images = photos.map((photo) =>
    Object.assign(new Image(), { fetchPriority: "low", src: photoUrl(photo, size, options) }));
  await Promise.allSettled(images.map((image) => image.decode()));
  return images;
}
