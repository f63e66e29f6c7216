"use strict";
// Draws each <figure class="chart"> with Plotly, from the JSON in it, and again whenever a control changes.

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("run-styles").textContent);
const MOST_MARKERS = 60;
const TIME_UNITS = [["hours", 3600], ["minutes", 60], ["seconds", 1]];

// Plotly reads some HTML in its labels, and users' text must stay text.
const asText = (text) => [...text].slice(-40).join("").replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function clockText(seconds) {
  if (seconds === null) return "";
  const [unit, size] = TIME_UNITS.find(([, size]) => seconds >= 2 * size) ?? TIME_UNITS.at(-1);
  return `, ${Number((seconds / size).toPrecision(3))} ${unit}`;
}

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.plot = figure.querySelector(".plot");
    this.curves = JSON.parse(figure.querySelector("script").textContent);
    this.keys = [...figure.querySelectorAll(".legend input")];
    this.log = figure.querySelector(".log");
    this.reset = figure.querySelector(".reset");
    this.isDrawn = false;
    this.zoom = {};
    const longest = Math.max(0, ...this.curves.map((curve) => curve.points.seconds.at(-1) ?? 0));
    this.timeUnit = TIME_UNITS.find(([, size]) => longest >= 2 * size) ?? TIME_UNITS.at(-1);
    figure.addEventListener("change", () => this.draw({ x: this.zoom.x }));
    this.reset.addEventListener("click", () => this.draw({}));
  }

  get axis() {
    return document.querySelector("[name=axis]:checked").value;
  }

  across(points) {
    if (this.axis !== "seconds") return points[this.axis];
    return points.seconds.map((seconds) => (seconds === null ? null : seconds / this.timeUnit[1]));
  }

  trace(curve, points, style) {
    const value = points.values.length ? "%{y:.7~g}" : "not finite";
    return {
      x: this.across(points),
      y: points.values.length ? points.values : points.steps.map(() => 0.97),
      customdata: points.steps.map((step, index) => [step, points.samples[index], clockText(points.seconds[index])]),
      meta: [asText(runs[curve.run].name), asText(curve.split)],
      hovertemplate:
        `<b>${value}</b><br>%{meta[0]}, %{meta[1]}<br>step %{customdata[0]:,d}` +
        "<br>%{customdata[1]:,d} samples%{customdata[2]}<extra></extra>",
      hoverlabel: { bgcolor: themed("--page"), bordercolor: runs[curve.run].colour, font: { color: themed("--ink") } },
      // Without a name of its own, a trace inherits the hidden markers of the one that stood in its place.
      uid: `curve${this.curves.indexOf(curve)}-${Object.keys(curve).find((key) => curve[key] === points)}`,
      cliponaxis: this.zoom.x !== undefined || this.zoom.y !== undefined,
      ...style,
    };
  }

  traces(curve) {
    const color = runs[curve.run].colour;
    const isFaint = curve.split === "train" && this.curves.some((other) => other.split === "validation");
    const line = {
      mode: curve.points.values.length <= (isFaint ? 1 : MOST_MARKERS) ? "lines+markers" : "lines",
      line: { color, width: isFaint ? 1 : 2, simplify: false },
      marker: { color, size: 5 },
      opacity: isFaint ? Number(themed("--behind")) : 1,
    };
    const star = { color, size: 13, symbol: "star", line: { color: themed("--ink"), width: 1 } };
    const cross = { size: 7, symbol: "x-thin", line: { color, width: 2 } };
    return [
      this.trace(curve, curve.points, line),
      this.trace(curve, curve.best, { mode: "markers", marker: star }),
      this.trace(curve, curve.notFinite, { mode: "markers", marker: cross, yaxis: "y2" }),
    ].filter((trace) => trace.x.length);
  }

  // Plotly fits the values' axis to all of a curve. After a zoom along x, it should fit what is in view.
  fitted(traces) {
    const [start, end] = this.zoom.x ?? [-Infinity, Infinity];
    let [low, high] = [Infinity, -Infinity];
    for (const { x, y } of traces.filter((trace) => !trace.yaxis)) {
      y.forEach((value, index) => {
        const height = this.log.checked ? Math.log10(value) : value;
        if (x[index] >= start && x[index] <= end && isFinite(height)) {
          [low, high] = [Math.min(low, height), Math.max(high, height)];
        }
      });
    }
    // Around a constant, Plotly would show one unit each way, however small the constant is.
    if (low === high && low && !this.log.checked) return [low - Math.abs(low) / 2, high + Math.abs(high) / 2];
    return low < high && this.zoom.x ? [low - (high - low) / 20, high + (high - low) / 20] : undefined;
  }

  draw(zoom = this.zoom) {
    this.zoom = zoom;
    const shown = this.curves.filter((curve, index) => this.keys[index].checked && byId(`show${curve.run}`).checked);
    const traces = shown.flatMap((curve) => this.traces(curve));
    const axis = (range) => ({
      ...(range ? { range: [...range] } : { autorange: true }),
      gridcolor: themed("--rule"),
      zeroline: false,
      automargin: true,
      exponentformat: "e",
      minorloglabels: "complete",
    });
    const hasTimes = traces.some((trace) => trace.x.some((x) => x !== null));
    const timeTitle = hasTimes ? this.timeUnit[0] : "no times were logged";
    const layout = {
      xaxis: {
        ...axis(zoom.x),
        title: { text: this.axis === "seconds" ? timeTitle : this.axis, standoff: 4 },
        type: "linear",
        rangemode: "tozero",
        exponentformat: "SI",
      },
      yaxis: { ...axis(zoom.y ?? this.fitted(traces)), type: this.log.checked ? "log" : "linear" },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      margin: { l: 46, r: 8, t: 8, b: 36 },
      font: { color: themed("--faint"), size: 11, family: getComputedStyle(this.figure).fontFamily },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      hovermode: "closest",
      hoverdistance: 60,
      dragmode: byId("zoom").checked && "zoom",
    };
    // With no dragging, Plotly takes a finger's tap and the click that follows it for a double click.
    const doubleClick = byId("zoom").checked && "reset+autosize";
    Plotly.react(this.plot, traces, layout, { displayModeBar: false, showTips: false, responsive: true, doubleClick });
    const hasDropped = this.log.checked && shown.some((curve) => curve.points.values.some((value) => value <= 0));
    this.figure.querySelector(".dropped").hidden = !hasDropped;
    this.figure.style.setProperty("--drawn", `${this.plot.clientWidth}px`);
    this.reset.hidden = !zoom.x && !zoom.y;
    if (!this.isDrawn) this.plot.on("plotly_relayout", (change) => this.follow(change));
    this.isDrawn = true;
  }

  follow(change) {
    const changed = (name) => Object.keys(change).some((key) => key.startsWith(`${name}.range`));
    const range = (name) => (changed(name) ? [...this.plot.layout[name].range] : undefined);
    if (change["xaxis.autorange"] || change["yaxis.autorange"]) this.draw({});
    else if (changed("xaxis") || changed("yaxis")) this.draw({ x: range("xaxis") ?? this.zoom.x, y: range("yaxis") });
  }
}

const charts = [...document.querySelectorAll(".chart")].map((figure) => new Chart(figure));
const redraw = (zoomOf) => charts.filter((chart) => chart.isDrawn).forEach((chart) => chart.draw(zoomOf(chart)));

// On a touch screen a drag scrolls the page, until the reader asks for zoom.
if (charts.length) byId("zoom").checked = !matchMedia("(pointer: coarse)").matches;

// A page may have hundreds of charts. Each is drawn as it comes near the window.
for (const chart of charts) {
  const watch = (entries) => entries.some((entry) => entry.isIntersecting) && !chart.isDrawn && chart.draw();
  new IntersectionObserver(watch, { rootMargin: "800px" }).observe(chart.figure);
}
addEventListener("beforeprint", () => charts.forEach((chart) => chart.draw()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw((chart) => chart.zoom));
document.addEventListener("change", ({ target }) => {
  if (target.id === "zoom") redraw((chart) => chart.zoom);
  else if (!target.closest(".chart")) redraw((chart) => (target.name === "axis" ? {} : { x: chart.zoom.x }));
});

// A click on a heading sorts the runs by its column. Runs without a value come last.
const byText = new Intl.Collator(undefined, { numeric: true }).compare;
for (const heading of document.querySelectorAll("#runs thead th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const isNumber = heading.classList.contains("number");
    const order = (...rows) => {
      const cells = rows.map((row) => row.cells[heading.cellIndex]);
      if (!isNumber) return sign * byText(...cells.map((cell) => cell.textContent));
      const [one, other] = cells.map((cell) => parseFloat(cell.dataset.value ?? cell.textContent));
      return isNaN(one) - isNaN(other) || sign * (one - other);
    };
    const [body] = byId("runs").tBodies;
    body.append(...[...body.rows].sort(order));
  });
}

// A small picture is enlarged with sharp pixels. Any other is never stretched.
addEventListener("load", () => {
  for (const image of document.images) {
    if (2 * image.naturalWidth <= image.clientWidth) image.style.imageRendering = "pixelated";
    else image.style.maxWidth = `${image.naturalWidth}px`;
  }
});
