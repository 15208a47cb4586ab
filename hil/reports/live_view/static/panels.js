// The page's panels, drawn with BokehJS from the declarations in panels.py.

const PANEL_COLOUR = "#171c26", GRID_COLOUR = "#2a3140", TEXT_COLOUR = "#97a1b3";
const LIMIT_COLOUR = "#ff5d5d", HOLD_COLOUR = "#8b7bf0";
const SYMBOLS = { line: "━", quad: "■", cross: "+", x: "×", circle: "○" };
const STATISTICS = {
  last: (values) => values.at(-1),
  max: (values) => Math.max(...values),
  mean: (values) => values.reduce((sum, value) => sum + value, 0) / values.length,
  rms: (values) => Math.sqrt(STATISTICS.mean(values.map((value) => value * value))),
};

/** Append an element with `tag` to `parent`, and return it. `text` is never parsed as HTML. */
export function appendElement(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

/** Set the text of `element`, unless it is unchanged, which saves a layout. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Append an entry to `legend` for each of `glyphs` that has a label. */
export function fillLegend(legend, glyphs) {
  for (const [, label, method, colour, { marker }] of glyphs) {
    if (!label) continue;
    const entry = appendElement(legend, "span");
    appendElement(entry, "i", "", SYMBOLS[marker ?? method] ?? "•").style.color = colour;
    entry.append(label);
  }
}

function createFigure(options) {
  const figure = Bokeh.Plotting.figure({
    x_range: new Bokeh.Range1d(), y_range: new Bokeh.Range1d(),
    sizing_mode: "stretch_both", tools: [], toolbar_location: null,
    background_fill_color: null, border_fill_color: null, outline_line_color: null,
    ...options,
  });
  for (const grid of [...figure.xgrids, ...figure.ygrids]) grid.grid_line_color = GRID_COLOUR;
  for (const axis of [...figure.xaxes, ...figure.yaxes]) {
    axis.setv({
      axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_tick_out: 0,
      major_label_text_color: TEXT_COLOUR, axis_label_text_color: TEXT_COLOUR,
      axis_label_text_font_style: "normal", axis_label_text_font_size: "12px",
    });
  }
  return figure;
}

/**
 * Add a glyph to `figure`, and return a function that replaces its columns.
 * At the level "overlay" it has a canvas apart from the axes, which then need no repainting,
 * but it is not clipped to them.
 */
function addGlyph(figure, [, , method, colour, properties], level = "overlay") {
  const names = method === "quad" ? ["left", "right", "bottom", "top"] : ["x", "y"];
  const mapNames = (getValue) => Object.fromEntries(names.map((name) => [name, getValue(name)]));
  const source = new Bokeh.ColumnDataSource({ data: mapNames(() => []) });
  const style = method === "scatter" && !properties.marker ? { line_color: null } : {};
  figure[method]({ ...mapNames((field) => ({ field })), source, level, color: colour, ...style, ...properties });
  return (columns) => {
    if (columns?.[names[0]].length || source.get_length()) {
      source.data = mapNames((name) => Float64Array.from(columns?.[name] ?? [], (value) => value ?? NaN));
    }
  };
}

function mountFigure(parent, figure, className) {
  const canvas = appendElement(parent, "div", `canvas ${className}`);
  Bokeh.Plotting.show(figure, appendElement(canvas, "div", "mount"));
  return canvas;
}

/** A plot of recent samples. Its time axis counts back from now, so that it needs no layout. */
export class TimePanel {
  constructor(parent, plot, hasTimeLabels) {
    const section = appendElement(parent, "section", "time"), heading = appendElement(section, "div", "heading");
    appendElement(heading, "h2", "", `${plot.title}, ${plot.unit}`);
    const readouts = appendElement(heading, "span", "readouts");
    this.readouts = plot.readouts.map(([label]) => appendElement(appendElement(readouts, "span", "", `${label} `), "b"));
    const figure = createFigure({ min_border: 4, min_border_left: 34, min_border_right: 16 });
    figure.x_range.setv({ start: -plot.window_s, end: 0 });
    figure.xaxes[0].major_label_overrides = new Map([[0, "now"], [-plot.window_s, `−${plot.window_s} s`]]);
    figure.xaxes[0].visible = hasTimeLabels;
    figure.yaxes[0].ticker.desired_num_ticks = 4;
    this.setHolds = addGlyph(figure, ["", "", "quad", HOLD_COLOUR, { fill_alpha: 0.16, line_color: null }]);
    this.setters = plot.glyphs.map((glyph) => addGlyph(figure, glyph));
    const legend = appendElement(heading, "span", "legend");
    fillLegend(legend, plot.glyphs);
    if (plot.limit) {
      const [label, value] = plot.limit;
      const glyph = ["", `${label} ${value}`, "line", LIMIT_COLOUR, { line_dash: "dashed", line_width: 1 }];
      addGlyph(figure, glyph)({ x: [-plot.window_s, 0], y: [value, value] });
      fillLegend(legend, [glyph]);
    }
    if (plot.note) appendElement(section, "div", "note", plot.note);
    mountFigure(section, figure, "");
    Object.assign(this, { plot, range: figure.y_range });
  }

  /** Draw `series` up to the time in `status`. Unless the run `isIdle`, keep to the plot's `redraw_ms`. */
  draw({ status }, series, isIdle) {
    const { plot } = this, startS = status.time_s - plot.window_s;
    if (!isIdle && performance.now() < this.drawnMs + plot.redraw_ms) return;
    this.drawnMs = performance.now();
    const getVisible = (source) => (series.get(source) ?? []).filter(([timeS]) => timeS >= startS);
    let [low, high] = plot.min_range;
    plot.glyphs.forEach(([source], index) => {
      const samples = getVisible(source), y = samples.map(([, value]) => value);
      this.setters[index]({ x: samples.map(([timeS]) => timeS - status.time_s), y });
      for (const value of y) if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
    });
    this.fitRange(low, high);
    const holds = status.holds.filter(([, endS]) => endS > startS);
    this.setHolds({
      left: holds.map(([timeS]) => Math.max(timeS, startS) - status.time_s),
      right: holds.map(([, timeS]) => timeS - status.time_s),
      bottom: holds.map(() => this.range.start), top: holds.map(() => this.range.end),
    });
    plot.readouts.forEach(([, statistic, sources, digits, unit], index) => {
      const values = sources.flatMap(getVisible).map(([, value]) => value).filter((value) => value !== null);
      const value = values.length ? STATISTICS[statistic](values) : NaN;
      const text = Math.abs(value) < 1e5 ? value.toFixed(digits) : value.toExponential(1);
      setText(this.readouts[index], values.length ? `${text} ${unit ?? plot.unit}` : "–");
      this.readouts[index].classList.toggle("over", plot.limit?.[2] === statistic && value > plot.limit[1]);
    });
  }

  /** Change the vertical range only if the data leave it or fill under half of it. */
  fitRange(low, high) {
    const { start, end } = this.range, margin = 0.12 * (high - low);
    if (!(low >= start && high < end && high - low > (end - start) / 2)) {
      this.range.setv({ start: low - (low ? margin : margin / 4), end: high + margin });
    }
  }
}

/** A square figure in mm, which shows the newest drawing under one key of the state. */
class SquareFigure {
  addGlyphs(figure, glyphs) {
    this.figure = figure;
    this.setters = glyphs.map((glyph) => [glyph[0], addGlyph(figure, glyph, "glyph")]);
  }

  /** Show `drawing` and return true, unless it is absent or already shown. */
  showDrawing(drawing) {
    if (!drawing || drawing === this.drawing) return false;
    if (drawing.width_mm !== this.drawing?.width_mm) this.resetRanges(drawing);
    this.drawing = drawing;
    for (const [source, setColumns] of this.setters) setColumns(drawing.columns[source]);
    setText(this.caption, drawing.caption);
    return true;
  }

  resetRanges({ centre_mm: [x, y], width_mm: width }) {
    this.figure.x_range.setv({ start: x - width / 2, end: x + width / 2 });
    this.figure.y_range.setv({ start: y - width / 2, end: y + width / 2 });
  }
}

/** A modality's drawing, with axes. */
export class ShapePanel extends SquareFigure {
  constructor(parent, plot) {
    super();
    const section = appendElement(parent, "section"), heading = appendElement(section, "div", "heading");
    appendElement(heading, "h2", "", plot.title);
    this.caption = appendElement(heading, "span", "quiet");
    this.name = plot.name;
    const [x_axis_label, y_axis_label] = plot.axis_labels;
    this.addGlyphs(createFigure({
      x_axis_label, y_axis_label, background_fill_color: "#05070a", min_border: 6, min_border_left: 54, min_border_bottom: 54,
    }), plot.glyphs);
    mountFigure(section, this.figure, "square");
    fillLegend(appendElement(section, "span", "legend"), plot.glyphs);
  }

  draw(state) {
    this.showDrawing(state[this.name]);
  }
}

/** The newest frame of the slice with `index`. The wheel zooms, a drag pans and a double click resets. */
export class PlanePanel extends SquareFigure {
  constructor(parent, index, glyphs) {
    super();
    const zoom = new Bokeh.WheelZoomTool({ zoom_on_axis: false });
    const figure = createFigure({ x_axis_type: null, y_axis_type: null, min_border: 0, tools: [new Bokeh.PanTool(), zoom] });
    figure.toolbar.active_scroll = zoom;
    this.image = new Bokeh.ColumnDataSource({ data: { image: [], x: [], y: [], dw: [], dh: [] } });
    const palette = Array.from({ length: 256 }, (_, level) => `rgb(${level},${level},${level})`);
    figure.image({
      ...Object.fromEntries(Object.keys(this.image.data).map((field) => [field, { field }])),
      source: this.image, origin: "top_left", anchor: "top_left",
      color_mapper: new Bokeh.LinearColorMapper({ palette, low: 0, high: 255 }),
    });
    this.addGlyphs(figure, glyphs);
    this.element = mountFigure(parent, figure, "square plane");
    this.element.addEventListener("dblclick", () => this.drawing && this.resetRanges(this.drawing));
    const name = appendElement(this.element, "span", "name");
    appendElement(name, "span", "slice", `Slice ${index} `);
    this.view = appendElement(name, "span", "view");
    [this.caption, this.right, this.up] = ["caption", "right", "up"].map((name) => appendElement(this.element, "span", name));
    this.index = index;
  }

  draw(state) {
    const drawing = state[`plane ${this.index}`];
    if (!this.showDrawing(drawing)) return;
    const { pixels: { shape, levels }, bounds_mm: [x, y, dw, dh] } = drawing.image;
    const { Uint8NDArray } = Bokeh.require("core/util/ndarray");
    const image = new Uint8NDArray(Uint8Array.from(atob(levels), (character) => character.charCodeAt(0)), shape);
    this.image.data = { image: [image], x: [x], y: [y], dw: [dw], dh: [dh] };
    setText(this.view, drawing.title);
    setText(this.right, `${drawing.directions[0]} →`);
    setText(this.up, `${drawing.directions[1]} ↑`);
  }
}
