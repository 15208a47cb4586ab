// Receives the server's updates, and draws the newest state once per animation frame at most.

import { PlanePanel, ShapePanel, TimePanel, appendElement, fillLegend, setText } from "./panels.js";

const MAX_WINDOW_S = 60; // as in panels.py
const RATE_WINDOW_MS = 3000, IDLE_TIMEOUT_MS = 400, STALE_TIMEOUT_MS = 1500;
const HOLD_ROW_COUNT = 12, MAX_LARGE_PLANE_COUNT = 4;

const getElement = (id) => document.getElementById(id);
const state = {};
const series = new Map(); // by source: [time in s, value or null] pairs
let panels, idleTimer, isDrawRequested = false, isConnected = true, receivedMs = 0, drawTimesMs = [];

function receiveMessage(message) {
  Object.assign(state, message.state);
  for (const [source, [timesS, values]] of message.series.flatMap(Object.entries)) {
    if (!series.has(source)) series.set(source, []);
    const samples = series.get(source);
    timesS.forEach((timeS, index) => samples.push([timeS, values[index]]));
    samples.splice(0, samples.findIndex(([timeS]) => timeS >= timesS.at(-1) - MAX_WINDOW_S));
  }
  receivedMs = performance.now();
  if (!isDrawRequested) requestAnimationFrame(drawPage);
  isDrawRequested = true;
}

function buildPanels(layout) {
  document.title = `${layout.title} – hil`;
  document.querySelector("main").hidden = false;
  setText(getElement("title"), layout.title);
  setText(getElement("subtitle"), layout.subtitle);
  getElement("progress").max = layout.end_s;
  fillLegend(getElement("plane-legend"), layout.plane_glyphs);
  const createPanel = (id) => (plot, index, plots) => plot.kind === "shape"
    ? new ShapePanel(getElement(id), plot)
    : new TimePanel(getElement(id), plot, plot.window_s !== plots[index + 1]?.window_s);
  return [...layout.plots.map(createPanel("plots")), ...layout.modality_panels.map(createPanel("modality"))];
}

/** Add a panel for each slice that has none. A live scanner may begin a slice during the run. */
function addPlanePanels({ plane_count, plane_glyphs }) {
  const planes = getElement("planes");
  const count = Math.max(plane_count, ...Object.keys(state).map((key) => 1 + Number(/^plane (\d+)$/.exec(key)?.[1] ?? 0)));
  if (planes.childElementCount === count) return;
  const isCompact = planes.classList.toggle("compact", count > MAX_LARGE_PLANE_COUNT);
  planes.style.setProperty("--columns", count > 9 ? Math.floor(Math.sqrt(count)) : Math.ceil(Math.sqrt(count)));
  const shrinkMarker = (glyph) => glyph[4].size ? glyph.with(4, { ...glyph[4], size: glyph[4].size / 2, line_width: 1 }) : glyph;
  while (planes.childElementCount < count) {
    panels.push(new PlanePanel(planes, planes.childElementCount, isCompact ? plane_glyphs.map(shrinkMarker) : plane_glyphs));
  }
}

function drawPage() {
  isDrawRequested = false;
  const { layout, status, result } = state;
  if (layout && status) {
    panels ??= buildPanels(layout);
    addPlanePanels(layout);
    for (const panel of panels) panel.draw(state, series, false);
    clearTimeout(idleTimer);
    idleTimer = setTimeout(() => panels.forEach((panel) => panel.draw(state, series, true)), IDLE_TIMEOUT_MS);
    setText(getElement("time"), `${status.time_s.toFixed(1)} of ${layout.end_s.toFixed(0)} s`);
    setText(getElement("phase"), status.phase);
    getElement("progress").value = status.time_s;
    const holds = status.holds.slice(-HOLD_ROW_COUNT).reverse();
    fillTable(getElement("holds"), holds.map(([startS, endS, reason]) => [reason, `at ${startS.toFixed(2)} s`, `for ${(endS - startS).toFixed(2)} s`]));
    drawTimesMs.push(performance.now());
    getElement("rate").dataset.count++;
  }
  if (result && getElement("result").hidden) showResult(result);
  showBanner();
}

function fillTable(body, rows) {
  while (body.rows.length > rows.length) body.deleteRow(-1);
  rows.forEach((cells, rowIndex) => {
    const row = body.rows[rowIndex] ?? body.insertRow();
    cells.forEach((text, index) => setText(row.cells[index] ?? row.insertCell(), text));
  });
}

function showResult({ checks, notes }) {
  fillTable(getElement("checks"), checks);
  checks.forEach((check, index) => (getElement("checks").rows[index].className = check.at(-1)));
  for (const note of notes) appendElement(getElement("notes"), "li", "", note);
  getElement("result").hidden = false;
}

/** Return the banner's class, headline and explanation. An old beam state is never shown as current. */
function describeBanner({ status, result }) {
  if (result) {
    const failed = result.checks.filter((check) => check.at(-1) === "fail").map(([label]) => label);
    const cause = result.verdict === "aborted" ? "The run did not reach its end." : failed.join("; ");
    return [result.verdict, result.headline, cause || "The checks are below."];
  }
  if (!isConnected) return ["unknown", "Disconnected", "hil no longer sends updates, so the beam's state is unknown."];
  if (!status) return ["", "Preparing", "The first run also compiles."];
  if (status.phase === "finished") return ["", "Scoring", "The run has ended."];
  const silenceMs = performance.now() - receivedMs;
  if (silenceMs > STALE_TIMEOUT_MS && status.phase === "treatment") {
    return ["unknown", "No updates", `None for ${(silenceMs / 1000).toFixed(0)} s, so the beam's state is unknown.`];
  }
  if (status.beam_on) return ["on", "Beam on", status.hold_reason && `Commanded off: ${status.hold_reason}`];
  if (status.hold_reason) return ["held", `Beam held: ${status.hold_reason}`, status.hold_explanation];
  return ["", "Beam off", "It is not held, but the device reports it off."];
}

function showBanner() {
  const [className, headline, explanation] = describeBanner(state);
  getElement("banner").className = className;
  setText(getElement("state"), headline);
  setText(getElement("reason"), explanation);
}

function showRate() {
  drawTimesMs = drawTimesMs.filter((timeMs) => timeMs > performance.now() - RATE_WINDOW_MS);
  const rate = (1000 * drawTimesMs.length) / RATE_WINDOW_MS;
  setText(getElement("rate"), isConnected ? `${rate.toFixed(0)} updates/s` : "");
}

const updates = new EventSource("updates");
updates.onmessage = (event) => receiveMessage(JSON.parse(event.data));
updates.onerror = () => {
  updates.close(); // another program may get this port
  isConnected = false;
  showBanner();
};
setInterval(() => { showBanner(); showRate(); }, 500);
