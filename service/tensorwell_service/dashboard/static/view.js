// What the user is looking at. It lives in the URL alone, so reloading, Back and links keep it.

const DEFAULTS = {
  kind: "", // of the flat list; none is the tree
  prefix: "",
  search: "",
  order: "size",
  page: "1",
  name: "", // the entry that is open
  index: "",
  exact: "",
};

export function view() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(
    Object.entries(DEFAULTS).map(([key, standard]) => [key, given.get(key) || standard]),
  );
}

// The address of this view with some changes.
export function link(changes) {
  const entries = Object.entries({ ...view(), ...changes });
  const unusual = entries.filter(([key, value]) => String(value) !== DEFAULTS[key]);
  return `#${new URLSearchParams(unusual)}`.replaceAll("%2F", "/");
}

// With `replace`, Back skips the view that is left.
export function go(changes, { replace = false } = {}) {
  location[replace ? "replace" : "assign"](link(changes));
}

export const listing = (changes) => ({ kind: "", prefix: "", search: "", page: 1, ...changes });

export const opening = (name) => ({ name, index: "", exact: "" });

// The field shows that part of the view, and keeps what is being typed until that part changes.
// The function that is returned puts the field's text into the view.
export function bind(input, key) {
  let shown = (input.value = view()[key]);
  addEventListener("hashchange", () => {
    if (shown !== view()[key]) shown = input.value = view()[key];
  });
  return (changes, options) => go({ ...changes, [key]: (shown = input.value) }, options);
}
