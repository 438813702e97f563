// The figures and tables, from one overview.

import { $, html, show, svg } from "./dom.js";
import { ago, amount, command, count, duration, number, percent } from "./format.js";

export const ROWS = 25;

const id = (text) => html("code", {}, text ?? "–");
const badge = (state) => html("span", { class: `badge ${state}` }, state);
const why = (text) => html("span", { class: "why" }, text);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const button = (text, action, target) =>
  html("button", { [`data-${action}`]: target, "aria-label": `${text} ${target}` }, text);

function use(resource, used = 0, total = 0) {
  if (!total) return "–";
  const bar = svg("svg", { class: "bar", "aria-hidden": true }, svg("rect", { width: percent(used, total), height: "100%" }));
  return html("span", { class: "use" }, bar, `${amount(resource, used)} / ${amount(resource, total)}`);
}

// `columns` maps each heading to the cell of a row. One that is false is left out.
function table(name, rows, empty, columns, total = rows.length) {
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const head = html("tr", {}, shown.map(([heading]) => html("th", { scope: "col" }, heading)));
  const line = (row) => html("tr", {}, shown.map(([heading, cell]) => html("td", { "data-label": heading }, cell(row))));
  const parts = [];
  if (rows.length) parts.push(html("table", {}, html("thead", {}, head), html("tbody", {}, rows.map(line))));
  else if (empty) parts.push(html("p", { class: "empty" }, empty));
  if (total > rows.length) parts.push(html("p", { class: "more" }, `And ${number(total - rows.length)} more.`));
  show($(name), parts);
}

function showFigures({ now, tallies, waiting, counts, spending, virtual_cluster, clients }) {
  const figure = (name, value, note, tone = "") =>
    html("div", { class: `card ${tone}` }, html("dt", {}, name), html("dd", {}, html("b", {}, value), note));
  const states = ["booting", "draining", "stopping"].map((state) => [state, sum(tallies, (t) => (t.state === state) * t.nodes)]);
  const changes = [...states, ["idle", sum(tallies, (t) => t.idle)]].filter(([, n]) => n);
  const inUse = (name, resource) =>
    figure(name, percent(now.used[resource] ?? 0, now.total[resource]), `${amount(resource, now.used[resource])} of ${amount(resource, now.total[resource])}`);
  const { cost, idle_cost, node_seconds, idle_node_seconds } = spending;
  const queued = number(sum(waiting, (w) => w.count)) + (counts.waiting > waiting.length ? "+" : "");
  const nodeTime = node_seconds < 3600 ? duration(node_seconds) : `${number(Math.round(node_seconds / 360) / 10)} h`;
  const spent = cost
    ? figure("Cost so far", cost.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 }), `${percent(idle_cost, cost)} of it idle`)
    : figure("Node time so far", nodeTime, `${percent(idle_node_seconds, node_seconds)} of it idle`);
  show($("figures"), [
    figure("Nodes", number(now.nodes), changes.map(([state, n]) => `${number(n)} ${state}`).join(", ") || (now.nodes ? "all in use" : "none running")),
    inUse("CPU in use", "cpu"),
    now.total.gpu ? inUse("GPU in use", "gpu") : inUse("Memory reserved", "memory"),
    figure("Waiting", queued, waiting.length ? `the oldest for ${duration(waiting[0].seconds)}` : "nothing waits", waiting.length ? "warn" : ""),
    figure("Active clients", number(clients), `${count(counts.actors, "actor")}, ${count(counts.groups, "group")}`),
    !virtual_cluster && spent, // It is metered for the whole cluster only.
  ].filter(Boolean));
}

function showFleet({ tallies, managers, events, now }) {
  const of = (resource) => tallies.some((t) => t.total[resource]) && ((t) => use(resource, t.used[resource], t.total[resource]));
  table("tallies", tallies.slice(0, ROWS), "No nodes are running.", {
    Type: (t) => t.type,
    State: (t) => badge(t.state),
    Cluster: (t) => t.virtual_cluster ?? "default",
    Nodes: (t) => number(t.nodes),
    CPU: of("cpu"),
    GPU: of("gpu"),
  }, tallies.length);
  table("managers", managers, "", {
    Manager: (m) => m.name,
    Nodes: (m) => number(m.nodes),
    Limits: (m) => `${number(m.min_nodes)} to ${number(m.max_nodes)}`,
    Provider: (m) => (m.error || !m.connected ? html("span", { class: "error" }, m.error ?? "not connected") : why(m.delay ?? "no errors")),
  });
  table("events", events, "No node has come or gone yet.", {
    When: (e) => ago(now.seconds - e.seconds),
    Node: (e) => id(e.node),
    Became: (e) => badge(e.action),
    Reason: (e) => why(e.reason),
  });
}

function showNodes({ nodes, role }, match) {
  const of = (resource) =>
    nodes.some(({ node }) => node.total[resource]) &&
    (({ node }) => use(resource, node.total[resource] - node.free[resource], ["ready", "draining"].includes(node.state) && node.total[resource]));
  table("nodes", nodes, match ? `No node matches “${match}”.` : "No nodes. A manager launches them when work waits, or start one with ebbtide node.", {
    Node: ({ node }) => id(node.id),
    State: ({ node }) => badge(node.state),
    Cluster: ({ node }) => (node.virtual_cluster ?? "default") + (node.lent_by ? `, lent by ${node.lent_by}` : ""),
    CPU: of("cpu"),
    GPU: of("gpu"),
    Memory: of("memory"),
    "Why it is here": ({ node, reason }) => why(reason.replace(`${node.id} `, "").replace(/^is /, "")),
    Action: role === "admin" && (({ node }) => node.state !== "stopping" && button("Drain", "drain", node.id)),
  });
}

function shortfall({ shortfall, reason }) {
  const short = Object.entries(shortfall).map(([type, n]) => `${type} by ${number(n)}`).join(", ");
  return short ? `short of ${short}${reason && `: ${reason}`}` : "none";
}

function showWork({ waiting, jobs, actors, groups, virtual_clusters, counts, role, user }) {
  table("waiting", waiting, "Nothing is waiting.", {
    Needs: (w) => w.needs,
    Count: (w) => number(w.count),
    For: (w) => duration(w.seconds),
    Client: (w) => w.client.split("/").map((part) => html("div", {}, id(part))),
    Reason: (w) => why(w.reason),
  }, counts.waiting);
  table("jobs", jobs, "No jobs. Start one with ebbtide job submit.", {
    Job: (j) => id(j.id),
    State: (j) => badge(j.state),
    User: (j) => j.user,
    Command: (j) => html("code", { class: "command" }, command(j.command)),
    Submitted: (j) => ago(Date.now() / 1000 - j.submitted_at),
    Reason: (j) => why(j.reason),
    Output: role !== "read-only" && ((j) => (role === "admin" || j.user === user) && button("Log", "log", j.id)),
  }, counts.jobs);
  table("actors", actors, "No actors.", {
    Actor: (a) => a.title,
    User: (a) => a.user,
    Node: (a) => id(a.node),
    State: (a) => why(a.state),
  }, counts.actors);
  table("groups", groups, "No groups.", {
    Group: (g) => id(g.id),
    User: (g) => g.user,
    Strategy: (g) => g.strategy,
    Placed: (g) => `${g.nodes.filter(Boolean).length} of ${g.nodes.length}`,
    State: (g) => why(g.state),
  }, counts.groups);
  table("virtual_clusters", virtual_clusters, "None: every node serves the default cluster.", {
    Name: (c) => c.name,
    "Guarantee to limit": (c) => Object.entries(c.nodes).map(([type, [least, most]]) => html("div", {}, `${type}: ${number(least)} to ${number(most)}`)),
    Sharing: (c) => [c.divisible && "divisible", c.lend && "lends"].filter(Boolean).join(", ") || "–",
    Nodes: (c) => number(c.members),
    Borrowed: (c) => number(c.borrowed),
    Lent: (c) => number(c.lent),
    Shortfall: (c) => why(shortfall(c)),
  }, counts.virtual_clusters);
}

export function showPanels(overview, match) {
  showFigures(overview);
  showFleet(overview);
  showNodes(overview, match);
  showWork(overview);
}
