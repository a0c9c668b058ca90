// The client of the server's API.

const TIMEOUT_MS = 10_000;
export const BULK_TIMEOUT_MS = 120_000; // for requests that read many frames

export const getApiUrl = (endpoint, parameters) => `api/${endpoint}?${new URLSearchParams(parameters)}`;

// Request `endpoint` with the query `parameters`. Return an ImageBitmap for a PNG response, and otherwise parsed JSON.
export async function fetchApi(endpoint, parameters = {}, timeoutMs = TIMEOUT_MS) {
  let response, body;
  try {
    response = await fetch(getApiUrl(endpoint, parameters), { signal: AbortSignal.timeout(timeoutMs) });
    body = await response.blob();
  } catch {
    throw new Error("The viewer's server does not respond.");
  }
  if (!response.ok) throw new Error(await body.text());
  return body.type === "image/png" ? createImageBitmap(body) : JSON.parse(await body.text());
}
