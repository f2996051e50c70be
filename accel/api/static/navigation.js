// Keeps the viewer's place in the browser's history, so that Back undoes the last step.
"use strict";

const NO_FILTERS = { find: "", type: "", show: "" };

// The filters live in the fragment, so that a view can be bookmarked and passed on.
function filters() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(Object.keys(NO_FILTERS).map((name) => [name, given.get(name) ?? ""]));
}

// The rest is the entry's state. `opened` is the key of what the panel shows, `depth` counts the
// entries since the panel opened if they changed nothing else, and `typing` marks a search.
const place = () => ({ page: 0, opened: null, depth: 0, typing: false, ...history.state });

function navigate(changes, { filter = {}, replace = false } = {}) {
  const set = Object.entries({ ...filters(), ...filter }).filter(([, value]) => value);
  const state = { ...place(), depth: 0, typing: false, ...changes };
  history[replace ? "replaceState" : "pushState"](state, "", `#${new URLSearchParams(set)}`);
  dispatchEvent(new PopStateEvent("popstate"));
}

const setFilters = (filter, changes = {}) => navigate({ page: 0, ...changes }, { filter });

// All the keystrokes of one search are one step.
const typeSearch = (find) => navigate({ page: 0, typing: true }, { filter: { find }, replace: place().typing });

// A link in the panel is a step. Choosing something else on the map is not, so one Back closes the panel.
function openPanel(key, fromPanel) {
  const { opened, depth } = place();
  if (opened && !fromPanel) navigate({ opened: key, depth }, { replace: true });
  else navigate({ opened: key, depth: opened && !depth ? 0 : depth + 1 });
}

function closePanel() {
  const { opened, depth } = place();
  if (!opened) return;
  // At once, and not when the browser has gone back: a second Escape would otherwise leave the page.
  navigate({ opened: null }, { replace: true });
  if (depth) history.go(-depth);
}

history.scrollRestoration = "manual";
