// Sending an example of the reference, and showing it as curl with its answer.

import { token } from "./common.js";

const SHOWN_BYTES = 20_000;

export async function send(path, inputs, request, output) {
  const query = new URLSearchParams();
  const headers = {};
  for (const [place, { name, value }] of inputs.filter(([, input]) => input.value)) {
    if (place === "path") path = path.replace(`{${name}}`, () => encodeURIComponent(value));
    else if (place === "query") query.set(name, value);
    else headers[name] = value;
  }
  const url = new URL(`.${path}${query.size ? "?" : ""}${query}`, location);
  output.hidden = false;
  output.textContent = `${curl(url, headers, request)}\n\n`;
  try {
    const response = await fetch(url, {
      ...request,
      headers: { ...token.headers(), ...headers },
      cache: "no-store",
    });
    output.append(`${response.status} ${response.statusText}\n`);
    for (const [name, value] of response.headers) output.append(`${name}: ${value}\n`);
    output.append("\n");
    await showBody(response, output);
  } catch (error) {
    if (!request.signal.aborted) output.append(String(error));
  }
}

// A download may be gigabytes, so only its start is taken.
async function showBody(response, output) {
  const isText = /json|text/.test(response.headers.get("content-type"));
  const [reader, decoder] = [response.body?.getReader(), new TextDecoder()];
  const hex = (bytes) =>
    [...bytes].map((byte) => `${byte.toString(16).padStart(2, "0")} `).join("");
  let room = isText ? SHOWN_BYTES : 256;
  while (reader) {
    const { value, done } = await reader.read();
    if (done) return;
    const part = value.subarray(0, room);
    output.append(isText ? decoder.decode(part, { stream: true }) : hex(part));
    room -= value.length;
    if (room < 0) {
      output.append("…");
      return reader.cancel();
    }
  }
}

function curl(url, headers, { method, body }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = ["curl", "--globoff", "-X", method, quote(url.href)];
  if (token.get()) words.push('-H "Authorization: Bearer $(tensorwell token)"');
  for (const header of Object.entries(headers)) words.push("-H", quote(header.join(": ")));
  if (body) words.push("--data-binary", quote(body.name ? `@${body.name}` : body));
  return words.join(" ");
}
