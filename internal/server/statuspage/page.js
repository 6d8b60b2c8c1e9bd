"use strict";

// Every name reaches the page through append, as text. Nothing is ever parsed as HTML.
function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const $ = (id) => document.getElementById(id);
const named = (text) => el("bdi", "", text);
const dim = (text) => el("span", "dim", text);
const badge = (tier, text = tier) => el("span", `tier ${tier}`, text);
const percent = (part, whole) => `${whole ? Math.floor((100 * part) / whole) : 100}%`;
const card = (label, value, note) => el("div", "card", dim(label), el("b", "", value), dim(note));

function size(bytes) {
  const unit = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][unit]}`;
}

function filled(node, share) {
  node.style.setProperty("--full", share);
  return node;
}

function section(title, head, rows, empty, className = "") {
  if (!rows.length) return [el("h2", "", title), el("p", "dim", empty)];
  const row = (tag, cells) => el("tr", "", ...cells.map((cell) => el(tag, "", cell)));
  const table = el("table", "", el("thead", "", row("th", head)), el("tbody", "", ...rows.map((cells) => row("td", cells))));
  return [el("h2", "", title), el("div", `sheet ${className}`, table)];
}

async function get(route) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(route, { headers: token ? { Authorization: `Bearer ${token}` } : {}, signal: AbortSignal.timeout(10000) });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error), { status: reply.status });
  return body;
}

const maxRows = 200;
const maxStarts = 12;

const revision = (m) => Object.assign(el("code", "", (m.revision ?? "").slice(0, 12)), { title: m.revision ?? "" });
const nameCell = (m) => el("div", "", named(m.model), el("div", "dim", named(m.checkpoint ?? "")));

function modelRow(m) {
  const map = el("div", `map ${m.tier}`, ...[...(m.blocks ?? "")].map((digit) => filled(el("i"), digit / 9)));
  map.setAttribute("role", "img");
  map.ariaLabel = `${percent(m.cached_bytes, m.total_bytes)} cached`;
  const notes = [m.tenant, m.pinned && "pinned", m.chosen && "chosen", m.outdated && "outdated", m.open_files && `${m.open_files} open`];
  return [
    nameCell(m), revision(m), badge(m.tier), map, percent(m.cached_bytes, m.total_bytes), size(m.total_bytes), dim(notes.filter(Boolean).join(", ")),
  ];
}

const causes = { source: "source", retries: "throttling and retries", peers: "peers", disk: "disk", loader: "loader" };
const seconds = (s) => (s < 1 ? `${Math.round(s * 1000)} ms` : `${s.toFixed(1)} s`);
const clock = (time) => new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

function whyEvicted(e) {
  if (e.reason === "room") return `for ${e.for ?? "another tenant's model"}`;
  return e.reason === "limit" ? "to keep within a limit" : `by stoke ${e.reason}`;
}

function startedFrom(s) {
  const rest = s.peer_bytes > s.origin_bytes ? "peers" : "source";
  return { none: rest, partial: `disk + ${rest}` }[s.tier] ?? s.tier;
}

// startRow draws every timeline to the scale of the longest.
function startRow(s, longest) {
  const phase = (p) => Object.assign(filled(el("i", `cause-${p.cause}`), p.seconds / longest), { title: `${causes[p.cause]}: ${seconds(p.seconds)}` });
  const timeline = el("div", "timeline", ...s.timeline.map(phase));
  timeline.setAttribute("role", "img");
  timeline.ariaLabel = Object.entries(causes).map(([cause, text]) => `${text} ${seconds(s.spent[cause])}`).join(", ");
  const who = s.readers.map((r) => r.namespace || r.process || `user ${r.user}`);
  const notes = [
    s.running && "running", s.failed_reads && `${s.failed_reads} reads failed`,
    s.evicted && `evicted ${clock(s.evicted.at)} ${whyEvicted(s.evicted)}`,
  ];
  return [
    nameCell(s), revision(s), el("div", "", clock(s.began), el("div", "dim", named([...new Set(who)].join(", ")))), startedFrom(s),
    seconds(s.seconds), el("div", "", timeline, el("div", "dim note", named(notes.filter(Boolean).join("; ")))),
    `${causes[s.largest]} ${percent(s.spent[s.largest], s.seconds)}`,
  ];
}

function startsSection(starts) {
  const longest = Math.max(...starts.map((s) => s.seconds), 0.001);
  const [title, table] = section("Recent starts", ["Model", "Revision", "Began", "From", "Took", "Timeline", "Largest"],
    starts.map((s) => startRow(s, longest)), "None is recorded.");
  const legend = el("div", "legend", ...Object.entries(causes).map(([cause, text]) => el("span", "", el("i", `cause-${cause}`), text)));
  return starts.length ? [title, legend, table] : [title, table];
}

function gpuRow(g) {
  const known = g.free_bytes !== undefined;
  const used = g.total_bytes - g.free_bytes;
  return [
    named(`${g.name ?? ""} ${g.uuid}`), g.kind, known ? filled(el("div", "bar gpu"), used / g.total_bytes) : "",
    known ? `${size(used)} of ${size(g.total_bytes)}` : "unknown", g.utilization === undefined ? "unknown" : `${g.utilization}%`,
  ];
}

const samples = [];

// speed is of the last two seconds, in MB/s.
function speed(bytes) {
  const now = performance.now();
  samples.push({ now, bytes });
  while (samples.length > 2 && now - samples[0].now > 2000) samples.shift();
  return Math.max(0, Math.round((bytes - samples[0].bytes) / (now - samples[0].now || 1) / 1e3));
}

async function nodeView() {
  const [s, { models }, { starts }] = await Promise.all([get("v1/status"), get("v1/models?blocks=true"), get("v1/starts?limit=100")]);
  const shown = models.filter((m) => m.model.includes($("model").value));
  const busy = s.origin.in_flight > 0;
  const fetching = speed(s.origin.bytes + s.peers.bytes);
  const mount = s.mount.path ? `${s.mount.path}, ${s.mount.reason ?? s.mount.mode}${s.mount.keeper ? ", through a keeper" : ""}` : "no mount";
  return {
    name: s.node,
    about: `${s.version} · ${mount}`,
    pause: busy ? 250 : 1000,
    parts: [
      el("div", "cards",
        card("Cache", size(s.cache.used_bytes), `of ${size(s.cache.limit_bytes)}`),
        card("Fetching", busy ? `${fetching} MB/s` : "idle", `${s.origin.in_flight} in flight`),
        card("From the source", size(s.origin.bytes), `${s.origin.retries} retried`),
        card("From peers", size(s.peers.bytes), `${size(s.peers.served_bytes)} served`),
        card("Readers waited", `${s.activity.blocked_seconds.toFixed(1)} s`, `${s.activity.read_errors} failed`)),
      ...section(shown.length > maxRows ? `Models: the first ${maxRows} of ${shown.length}` : "Models",
        ["Model", "Revision", "Tier", "Blocks", "Cached", "Size", ""], shown.slice(0, maxRows).map(modelRow),
        models.length ? "No model matches." : "Nothing is cached. Read a model under the mount, or run stoke pull."),
      ...startsSection(starts.filter((start) => start.model.includes($("model").value)).slice(0, maxStarts)),
      ...section("Transfers", ["Model", "Progress", "Fetched", "Left"], s.transfers.map((m) => [
        named(m.model), filled(el("div", "bar partial"), m.cached_bytes / m.total_bytes), size(m.cached_bytes), size(m.total_bytes - m.cached_bytes),
      ]), "None."),
      ...section("GPUs", ["Device", "Kind", "Memory", "", "Busy"], s.gpus.map(gpuRow), "This node has none."),
      ...section("Resident", ["Model", "Device", "Size", "Leases"], s.residents.map((r) => [
        named(r.variant ? `${r.model} (${r.variant})` : r.model), r.device, size(r.bytes), String(r.leases),
      ]), "No model is in RAM or GPU memory."),
    ],
  };
}

const letters = { gpu: "G", memory: "M", disk: "D", partial: "P", none: "" };

async function hintsView() {
  const fleet = await get(`v1/fleet?${new URLSearchParams({ model: $("model").value, node: $("node").value })}`);
  const count = (shown, total, noun) => `${shown < total ? `${shown} of ` : ""}${total} ${noun}${total === 1 ? "" : "s"}`;
  const cell = (tier, i) => Object.assign(badge(tier, letters[tier]), { title: `${fleet.nodes[i]}: ${tier}` });
  return {
    name: "hints",
    about: `${count(fleet.models.length, fleet.total_models, "model")} on ${count(fleet.nodes.length, fleet.total_nodes, "node")}`,
    pause: fleet.total_nodes > 500 ? 10000 : 1000,
    parts: [
      el("div", "", ...Object.keys(letters).map((tier) => badge(tier))),
      ...section("Models by nodes", ["Model", "Size", "Nodes", ...fleet.nodes.map(named)],
        fleet.models.map((m) => [named(m.model), size(m.total_bytes), String(m.holders), ...m.tiers.map(cell)]),
        fleet.total_nodes ? "No node holds such a model." : "No node matches. Daemons report here when started with --hints.", "fleet"),
    ],
  };
}

const view = document.body.dataset.view === "node" ? nodeView : hintsView;
const main = document.querySelector("main");
let turn = 0;

// draw leaves an unchanged page alone, and keeps a changed one scrolled as it was.
function draw(parts) {
  const next = el("main", "", ...parts);
  main.className = "";
  if (main.isEqualNode(next)) return;
  const scrolled = [...main.querySelectorAll(".sheet")].map((sheet) => sheet.scrollLeft);
  main.replaceChildren(...next.childNodes);
  main.querySelectorAll(".sheet").forEach((sheet, i) => { sheet.scrollLeft = scrolled[i] ?? 0; });
}

async function refresh() {
  const mine = ++turn;
  let page, problem;
  try {
    page = await view();
  } catch (error) {
    problem = error;
  }
  if (mine !== turn) return;
  const locked = problem?.status === 401;
  $("login").hidden = !locked;
  $("problem").hidden = !problem || (locked && !sessionStorage.getItem("token"));
  if (page) {
    document.title = `Stoke ${page.name}`;
    $("name").textContent = page.name;
    $("about").textContent = page.about;
    draw(page.parts);
  } else {
    $("problem").textContent = locked ? "That token is not accepted." : problem.status ? problem.message : "The server does not answer. Trying again.";
    main.className = "stale";
  }
  if (!locked) setTimeout(() => mine === turn && refresh(), page?.pause ?? 2000);
}

$("node").hidden = view === nodeView;
$("model").oninput = $("node").oninput = refresh;
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim().replace(/[^!-~]/g, "?")); // A header takes only ASCII.
  refresh();
};
refresh();
