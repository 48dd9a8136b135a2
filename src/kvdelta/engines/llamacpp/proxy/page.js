// Fills in page.html. Everything from the server goes in as textContent, so a prompt is never read as markup.
"use strict";

const element = (id) => document.getElementById(id);
const count = (number) => (number === null ? "" : number.toLocaleString("en"));
let key = "";
let shown = "";

async function fetched(path) {
  const response = await fetch(`kvdelta/${path}`, { headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const body = await response.json();
  if (response.status === 401) element("login").hidden = false;
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

function size(bytes) {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

async function showExcerpt(request) {
  const excerpt = await fetched(`requests/${request.id}`).catch((error) => ({ known: error.message, new: "" }));
  element("excerpt-title").textContent = `Around token ${count(request.left_at)}, with what was new marked`;
  element("known").textContent = excerpt.known;
  element("new").textContent = excerpt.new;
  element("excerpt").hidden = false;
  element("excerpt").scrollIntoView({ block: "nearest" });
}

function addRow(request) {
  const row = element("requests").insertRow();
  const add = (text, className = "") => Object.assign(row.insertCell(), { textContent: text, className });
  add(new Date(request.time * 1000).toLocaleTimeString());
  add([request.route, request.model].filter(Boolean).join(" "));
  for (const number of [request.tokens, request.reused, request.restored]) add(count(number), "number");
  add(request.restored && request.seconds_saved !== null ? `${request.seconds_saved.toFixed(2)} s` : "", "number");
  add(count(request.left_at), "number");
  add(request.reason ?? "");
  const button = Object.assign(document.createElement("button"), { textContent: "Show text" });
  button.addEventListener("click", () => showExcerpt(request));
  add("").append(button);
}

async function refresh() {
  try {
    const { store, waiting, problems, requests } = await fetched("status");
    element("message").textContent = [...problems, ...(store ? [] : ["The store does not answer."])].join("\n");
    element("bytes").textContent = store ? size(store.bytes) : "";
    element("written").textContent = store ? size(store.written.store + store.written.slot_files) : "";
    element("memory").textContent = store ? size(store.memory_bytes) : "";
    const kinds = Object.entries(store?.by_kind ?? {}).map(([kind, bytes]) => `${kind} ${size(bytes)}`);
    element("kinds").textContent = store ? `On disk: ${kinds.join(", ")}.` : "";
    element("tokens").textContent = store ? count(store.tokens) : "";
    element("saving").textContent = store?.saving ? `${store.saving.toFixed(2)}x` : "";
    element("rung").textContent = store ? store.rung : "";
    element("waiting").textContent = waiting;
    if (JSON.stringify(requests) !== shown) {
      shown = JSON.stringify(requests);
      element("requests").replaceChildren();
      requests.forEach(addRow);
    }
    element("login").hidden = true;
    element("figures").hidden = false;
  } catch (error) {
    element("message").textContent = error.message;
  }
}

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = element("key").value.trim();
  refresh();
});
setInterval(() => element("login").hidden && refresh(), 2000);
refresh();
