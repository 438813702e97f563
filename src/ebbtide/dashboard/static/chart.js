// Use, with waiting demand stacked on it, against capacity. Launches and drains lie beneath.

import { $, html, show, svg } from "./dom.js";
import { ago, amount, duration, number } from "./format.js";

const HEIGHT = 250, TOP = 20, FLOOR = HEIGHT - 54, LEFT = 58, RIGHT = 14;
const MARK_WIDTH = 12;
const HEADROOM = 3; // A long queue would flatten the rest, so the axis ends at this times capacity.
const MOST_OWN_SAMPLES = 1800; // An hour of refreshes.
const TIME_STEPS = [5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

const chart = $("chart");
let all = [], shown = [], x, cursor = null; // The cursor is a time, or null for the present.
let within = null; // The virtual cluster that is shown, if not the whole.

// The head keeps no history of a virtual cluster, so the page keeps what it has seen of one.
export function showChart({ history, now, virtual_cluster }) {
  const continues = virtual_cluster && virtual_cluster === within && all.at(-1).seconds <= now.seconds;
  const earlier = continues ? all.slice(1 - MOST_OWN_SAMPLES) : history;
  all = [...earlier.filter((sample) => sample.seconds < now.seconds), now];
  within = virtual_cluster;
  $("own-history").hidden = !within;
  draw();
}

function draw() {
  if (!all.length) return;
  const resource = $("resource").value, end = all.at(-1).seconds, width = chart.clientWidth;
  const span = Math.min(Number($("range").value), Math.max(within ? end - all[0].seconds : end, 10));
  shown = all.slice(Math.max(0, all.findLastIndex((sample) => sample.seconds <= end - span)));
  x = (seconds) => LEFT + Math.max(0, 1 - (end - seconds) / span) * (width - LEFT - RIGHT);

  const total = (sample) => sample.total[resource] ?? 0, used = (sample) => sample.used[resource] ?? 0;
  const demand = (sample) => used(sample) + (sample.wanted[resource] ?? 0);
  const most = Math.max(...shown.map(total)), peak = Math.max(...shown.map(demand));
  const highest = Math.max(most, Math.min(peak, HEADROOM * most || peak)) || 1;
  const step = roundStep(highest / 4, resource), ceiling = step * Math.ceil(highest / step);
  const y = (value) => FLOOR - Math.min(1, value / ceiling) * (FLOOR - TOP);
  const line = (value) => shown.map((s, n) => `${n ? "H" : "M"}${x(s.seconds)}${n ? "V" : " "}${y(value(s))}`).join("");
  const area = (value) => `${line(value)}V${FLOOR}H${x(shown[0].seconds)}Z`;

  const parts = [];
  for (let n = 0; n * step <= ceiling; n++) {
    parts.push(svg("path", { class: "grid", d: `M${LEFT} ${y(n * step)}H${width - RIGHT}` }));
    parts.push(label(LEFT - 8, y(n * step) + 4, "end", n ? amount(resource, n * step) : "0"));
  }
  const least = span / Math.max(2, Math.floor(width / 130));
  const every = TIME_STEPS.find((seconds) => seconds >= least) ?? 86400 * Math.ceil(least / 86400);
  for (let back = 0; back <= span; back += every) {
    parts.push(label(x(end - back), HEIGHT - 4, "middle", back ? `−${duration(back)}` : "now"));
  }
  parts.push(
    svg("path", { class: "wanted", d: area(demand) }),
    svg("path", { class: "used", d: area(used) }),
    svg("path", { class: "total", d: line(total) }),
    ...marks("launches", FLOOR + 12, -1),
    ...marks("drains", FLOOR + 26, 1),
  );
  if (peak > ceiling) parts.push(label(width - RIGHT, 12, "end", `Demand is off the scale: up to ${amount(resource, peak)}`));
  if (cursor !== null) parts.push(svg("path", { class: "cursor", d: `M${x(shown[picked()].seconds)} ${TOP}V${FLOOR + 34}` }));
  chart.setAttribute("height", HEIGHT);
  show(chart, parts);
  showLegend(shown[picked()], resource, end);
}

const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

const picked = () =>
  cursor === null ? shown.length - 1 : Math.max(0, shown.findLastIndex((sample) => sample.seconds <= cursor));

function roundStep(least, resource) {
  if (resource === "memory") return 2 ** Math.ceil(Math.log2(Math.max(1, least)));
  const power = 10 ** Math.floor(Math.log10(Math.max(1, least)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

// The counters only rise. Rises that would overlap on the screen become one mark.
function marks(counter, y, direction) {
  const found = [];
  shown.forEach((sample, n) => {
    const before = n ? shown[n - 1][counter] : sample === all[0] && x(sample.seconds) > LEFT ? 0 : sample[counter];
    const rise = sample[counter] - before, at = x(sample.seconds);
    if (rise > 0 && found.length && at - found.at(-1).at < MARK_WIDTH) found.at(-1).rise += rise;
    else if (rise > 0) found.push({ at, rise });
  });
  return found.flatMap(({ at, rise }, n) => {
    const d = `M${at - 5} ${y - 4 * direction}h10l-5 ${8 * direction}Z`, text = `×${number(rise)}`;
    const mark = svg("path", { class: counter, d }, svg("title", {}, `${counter}: ${number(rise)}`));
    const room = (found[n + 1]?.at ?? chart.clientWidth) - at > 14 + 7 * text.length;
    return rise > 1 && room ? [mark, label(at + 7, y + 4, "start", text)] : [mark];
  });
}

function showLegend(sample, resource, end) {
  const key = (kind, name, value) => html("span", { class: `key ${kind}` }, `${name} `, html("b", {}, value));
  show($("legend"), [
    key("total", "Capacity", amount(resource, sample.total[resource])),
    key("used", "In use", amount(resource, sample.used[resource])),
    key("wanted", "Waiting", amount(resource, sample.wanted[resource])),
    !within && key("launches", "Launches so far", number(sample.launches)),
    !within && key("drains", "Drains so far", number(sample.drains)),
    html("span", { class: "when" }, ago(end - sample.seconds)),
  ].filter(Boolean));
}

function point(seconds) {
  cursor = seconds;
  draw();
}

chart.onpointermove = ({ clientX }) => {
  const at = clientX - chart.getBoundingClientRect().left;
  point((shown.findLast((sample) => x(sample.seconds) <= at) ?? shown[0]).seconds);
};
chart.onpointerleave = chart.onblur = () => point(null);
chart.onkeydown = ({ key }) => {
  const next = shown[picked() + { ArrowLeft: -1, ArrowRight: 1 }[key]];
  if (next) point(next.seconds);
};
$("resource").onchange = $("range").onchange = draw;
new ResizeObserver(draw).observe(chart.parentNode);
