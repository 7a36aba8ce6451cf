// The OpenAPI document as a page, on which each example can be edited and sent.

import { $, element, get, token } from "./common.js";
import { plural } from "./format.js";
import { send } from "./sending.js";

$("token").value = token.get();
$("token").oninput = () => token.set($("token").value);

const api = await get("openapi.json");

function resolve(part = {}) {
  const [, , section, name] = part.$ref?.split("/") ?? [];
  return name ? api.components[section][name] : part;
}

// Backticks are all the Markdown that the descriptions use.
const prose = (text = "") =>
  text.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : part));

function typeOf(given) {
  const schema = resolve(given);
  if (schema.properties) return `{${Object.keys(schema.properties).join(", ")}}`;
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.oneOf) return "object"; // a batch's steps, each of which has its own route here
  const choices = schema.enum?.map((value) => JSON.stringify(value)) ?? schema.anyOf?.map(typeOf);
  if (choices) return [...new Set(choices)].join(" | ");
  if (schema.type === "array" && schema.items) return `[${typeOf(schema.items)}]`;
  return [schema.type ?? "any"].flat().join(" | ");
}

function field(name, schema, isRequired, description = schema.description, input = "") {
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
  summary.onclick = () =>
    details.open || history.replaceState(null, "", `#${operation.operationId}`);
  details.addEventListener("toggle", () => details.append(form(method, path, operation)), {
    once: true,
  });
  return details;
}

function form(method, path, operation) {
  const inputs = [];
  const parameter = ({ name, schema, required, description, in: place }) => {
    const example = String(schema.examples?.[0] ?? schema.default ?? "");
    const input = element("input", { name, required, placeholder: example, ariaLabel: name });
    if (required) input.value = example;
    if (name === "format" && schema.enum?.includes("json")) input.value = "json";
    inputs.push([place, input]);
    return field(name, schema, required, description, input);
  };
  const declared = operation.parameters.map(resolve);
  const parameters = declared.filter((each) => each.in !== "header").map(parameter);
  const headers = declared.filter((each) => each.in === "header").map(parameter);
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
    ...fields("Headers", headers),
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

const about = (tag) => api.tags.find(({ name }) => name === tag)?.description ?? "";

// Every word must be somewhere in a route: its path, its description or the names of its fields.
function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  for (const [node, text] of searchable) node.hidden = !words.every((word) => text.includes(word));
  for (const section of sections.values()) {
    section.hidden = !section.querySelector("details:not([hidden])");
  }
  const found = [...searchable.keys()].filter((node) => !node.hidden);
  $("found").textContent = plural(found.length, "route");
}

function wordsOf(method, path, operation) {
  const { operationId, tags, description, parameters, requestBody } = operation;
  const body = resolve(requestBody?.content["application/json"]?.schema).properties ?? {};
  const names = [...parameters.map(({ name }) => name), ...Object.keys(body)];
  return [method, path, operationId, about(tags?.[0]), description, ...names]
    .join(" ")
    .toLowerCase();
}

// A link names a section, or a route as "METHOD PATH" or by its operation id.
function followLink() {
  const id = decodeURIComponent(location.hash.slice(1));
  const target = $(id) ?? byOperationId.get(id);
  if (!target) return;
  if (target.closest("[hidden]")) search(($("search").value = ""));
  if ("open" in target) target.open = true;
  target.scrollIntoView();
}

const sections = new Map();
const searchable = new Map();
const byOperationId = new Map();
for (const [path, methods] of Object.entries(api.paths)) {
  for (const [method, operation] of Object.entries(methods)) {
    const tag = operation.tags?.[0] ?? "other";
    if (!sections.has(tag)) {
      const properties = { id: `about ${tag}`, className: "card" };
      const heading = element("h2", {}, tag, element("small", {}, about(tag)));
      sections.set(tag, element("section", properties, heading));
      $("contents").append(element("a", { href: `#${properties.id}` }, tag));
    }
    const node = route(method.toUpperCase(), path, operation);
    sections.get(tag).append(node);
    searchable.set(node, wordsOf(method, path, operation));
    byOperationId.set(operation.operationId, node);
  }
}
$("about").append(...prose(api.info.description));
$("routes").append(...sections.values());
$("search").oninput = () => search($("search").value);
addEventListener("hashchange", followLink);
search("");
followLink();
