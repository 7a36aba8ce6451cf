// The OpenAPI document as a page, on which each example can be edited and sent.

import { $, element, get, token } from "./common.js";

const SHOWN_BYTES = 20_000;

const api = await get("openapi.json");

const resolve = (schema = {}) =>
  schema.$ref ? api.components.schemas[schema.$ref.split("/").at(-1)] : schema;

// Backticks are all the Markdown that the descriptions use.
const prose = (text = "") =>
  text.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : part));

function typeOf(given) {
  const schema = resolve(given);
  const choices =
    schema.enum?.map((value) => JSON.stringify(value)) ??
    (schema.anyOf ?? schema.oneOf)?.map(typeOf);
  if (choices) return [...new Set(choices)].join(" | ");
  if (schema.type === "array" && schema.items) return `[${typeOf(schema.items)}]`;
  return [schema.type ?? "any"].flat().join(" | ");
}

function field(name, schema, isRequired, description = resolve(schema).description, input = "") {
  const label = [element("code", {}, name), isRequired ? " required" : ""];
  const cells = [label, [element("code", {}, typeOf(schema))], [...prose(description), input]];
  return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
}

function fields(title, rows) {
  return rows.length
    ? [element("h3", {}, title), element("table", { className: "fields" }, ...rows)]
    : [];
}

function properties(given, marksRequired) {
  const { properties = {}, required = [] } = resolve(given);
  const names = new Set([...required, ...Object.keys(properties)]);
  return [...names].map((name) =>
    field(name, properties[name], marksRequired && required.includes(name)),
  );
}

function route(method, path, operation) {
  const summary = element(
    "summary",
    {},
    element("b", { className: method }, method),
    element("code", {}, path),
  );
  summary.append(
    element(
      "span",
      { className: "quiet" },
      ...prose(operation.description?.split("\n\n")[0] ?? operation.summary),
    ),
  );
  const details = element("details", { id: `${method} ${path}` }, summary);
  details.addEventListener("toggle", () => details.append(form(method, path, operation)), {
    once: true,
  });
  return details;
}

function form(method, path, operation) {
  const inputs = [];
  const parameters = (operation.parameters ?? []).map(
    ({ name, schema, required, description, in: place }) => {
      const example = String(schema.examples?.[0] ?? schema.default ?? "");
      const input = element("input", {
        name,
        required,
        [required ? "value" : "placeholder"]: example,
      });
      input.ariaLabel = name;
      inputs.push([place, input]);
      return field(name, schema, required, description, input);
    },
  );
  const content = operation.requestBody?.content;
  const json = content?.["application/json"]?.schema;
  const body = json
    ? element("textarea", {
        value: JSON.stringify(resolve(json).examples?.[0] ?? {}),
        rows: 3,
        spellcheck: false,
      })
    : content && element("input", { type: "file" });
  if (body) body.ariaLabel = "Body";
  const success = Object.values(operation.responses)[0];
  const output = element("pre", { hidden: true });
  const node = element(
    "form",
    {},
    element("p", {}, ...prose(operation.description)),
    ...fields("Parameters", parameters),
    ...fields("Body", properties(json, true)),
    element("p", {}, ...prose(operation.requestBody?.description)),
    body ?? "",
    element("p", {}, element("button", { className: "primary" }, "Send")),
    output,
    ...fields("Response", properties(success.content?.["application/json"]?.schema, false)),
  );
  let sending;
  node.onsubmit = (event) => {
    event.preventDefault();
    sending?.abort();
    sending = new AbortController();
    const request = { method, body: json ? body.value : body?.files[0], signal: sending.signal };
    send(path, inputs, request, output);
  };
  return node;
}

async function send(path, inputs, request, output) {
  const query = new URLSearchParams();
  const headers = token.headers();
  for (const [place, { name, value }] of inputs.filter(([, input]) => input.value)) {
    if (place === "path") path = path.replace(`{${name}}`, () => encodeURIComponent(value));
    else if (place === "query") query.set(name, value);
    else headers[name] = value;
  }
  const url = new URL(`.${path}${query.size ? "?" : ""}${query}`, location);
  output.hidden = false;
  output.textContent = `${curl(url, request)}\n\n`;
  try {
    const response = await fetch(url, { ...request, headers, cache: "no-store" });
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

function curl(url, { method, body }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = ["curl", "-X", method, quote(url.href)];
  if (token.get()) words.push('-H "Authorization: Bearer $(tensorwell token)"');
  if (body) words.push("--data-binary", quote(body.name ? `@${body.name}` : body));
  return words.join(" ");
}

const sections = new Map();
for (const [path, methods] of Object.entries(api.paths)) {
  for (const [method, operation] of Object.entries(methods)) {
    const tag = operation.tags?.[0] ?? "other";
    if (!sections.has(tag))
      sections.set(tag, element("section", { className: "card" }, element("h2", {}, tag)));
    sections.get(tag).append(route(method.toUpperCase(), path, operation));
  }
}
$("about").append(...prose(api.info.description));
$("routes").append(...sections.values());
$("token").value = token.get();
$("token").oninput = () => token.set($("token").value);
