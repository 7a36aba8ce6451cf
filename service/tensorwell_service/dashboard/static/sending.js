// Sending an example of the reference, and showing it as curl with its answer.

import { token } from "./common.js";

const SHOWN_BYTES = 20_000;
const SHOWN_ELEMENTS = 256;
const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: globalThis.Float16Array,
  float32: Float32Array,
  float64: Float64Array,
};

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
    await showBody(response, url, output);
  } catch (error) {
    if (!request.signal.aborted) output.append(String(error));
  }
}

// A download may be gigabytes, so only its start is taken.
async function showBody(response, url, output) {
  const isText = /json|text/.test(response.headers.get("content-type"));
  const isRaw = response.status === 200 && (url.searchParams.get("format") ?? "raw") === "raw";
  const Elements = isRaw && ARRAYS[response.headers.get("tensorwell-dtype")];
  const wanted = isText ? SHOWN_BYTES : SHOWN_ELEMENTS * (Elements?.BYTES_PER_ELEMENT ?? 0);
  const [start, isWhole] = await firstBytes(response, wanted);
  if (isText) output.append(new TextDecoder().decode(start));
  else if (Elements) output.append(`Raw bytes, as elements: ${new Elements(start).join(", ")}`);
  else return isWhole || output.append("Binary data: save it with curl's --output.");
  if (!isWhole) output.append(" …");
}

async function firstBytes(response, wanted) {
  const [reader, pieces] = [response.body?.getReader(), []];
  let length = 0;
  while (reader && length <= wanted) {
    const { value, done } = await reader.read();
    if (done) break;
    pieces.push(value);
    length += value.length;
  }
  await reader?.cancel();
  return [await new Blob(pieces).slice(0, wanted).arrayBuffer(), length <= wanted];
}

function curl(url, headers, { method, body }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = ["curl", "--globoff", "-X", method, quote(url.href)];
  if (token.get()) words.push('-H "Authorization: Bearer $(tensorwell token)"');
  for (const header of Object.entries(headers)) words.push("-H", quote(header.join(": ")));
  if (body) words.push("--data-binary", quote(body.name ? `@${body.name}` : body));
  return words.join(" ");
}
