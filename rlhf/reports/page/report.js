"use strict";
// Whatever comes from a run is set as textContent, or escaped for Plotly.
const shown = JSON.parse(document.getElementById("shown").textContent);
const COLOURS = ["#2f6fde", "#e07b1a", "#1a9e77", "#c2418f", "#7c5cd6", "#8c6d31", "#17a2b8", "#d13c3c"];
const STAGE_COLOURS = ["#5b8fa8", "#d9b650", "#9c8fbf", "#3d5a6c", "#a9c79a", "#b9bec6"];
const ROWS_AT_A_TIME = 8;
const colourOf = (run) => COLOURS[run % COLOURS.length];
const short = (value) => String(Number(value.toPrecision(3)));
const escaped = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function tracesOf(curve, chart) {
  const isHeldOut = curve.split === "held-out", several = shown.runs.length > 1;
  const colour = colourOf(several ? curve.run : Number(!isHeldOut));
  const hasHeldOut = chart.curves.some((other) => other.run === curve.run && other.split === "held-out");
  const name = (several ? `${escaped(shown.runs[curve.run])}, ` : "") + curve.split + (curve.earlier ?? "");
  const line = {
    x: curve.x, y: curve.y, name, legendgroup: name,
    mode: curve.scattered || curve.x.length === 1 ? "markers" : isHeldOut && curve.x.length < 40 ? "lines+markers" : "lines",
    opacity: hasHeldOut && !isHeldOut ? 0.55 : 1,
    line: { color: colour, width: isHeldOut ? 2.5 : 1.5, dash: curve.earlier ? "dot" : "solid" },
    marker: { color: colour, size: isHeldOut ? 7 : 5 },
    hovertemplate: `%{y:.4~g} at %{x:.5~g}<br>${name}<extra></extra>`,
  };
  if (!curve.low) return [line];
  const band = {
    x: [...curve.x, ...[...curve.x].reverse()], y: [...curve.high, ...[...curve.low].reverse()],
    mode: "none", fill: "toself", fillcolor: `${colour}24`, hoverinfo: "skip", showlegend: false, legendgroup: name,
  };
  return [band, line];
}

function draw(container, chart) {
  const style = getComputedStyle(document.documentElement), rule = style.getPropertyValue("--line");
  const axis = { gridcolor: rule, zerolinecolor: rule, automargin: true, exponentformat: "e" };
  const names = shown.runs.map(escaped), rows = names.map((_, row) => row);
  const traces = chart.bars
    ? chart.bars.map((bar, order) => ({
        type: "bar", orientation: "h", name: bar.name, x: bar.seconds, y: rows, width: names.length > 1 ? 0.6 : 0.35,
        marker: { color: STAGE_COLOURS[order] }, hovertemplate: `${bar.name}: %{x:,.1f} s<extra></extra>`,
      }))
    : chart.curves.flatMap((curve) => tracesOf(curve, chart));
  const byRun = { tickvals: rows, ticktext: names, range: [rows.length - 0.5, -0.5], showgrid: false, zeroline: false };
  const layout = {
    margin: { l: 8, r: 8, t: 8, b: 8 }, paper_bgcolor: "#0000", plot_bgcolor: "#0000", barmode: "stack",
    font: { family: "system-ui, sans-serif", size: 11, color: style.getPropertyValue("--quiet") },
    showlegend: Boolean(chart.bars) || names.length === 1, // the verdicts show each run's colour
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, title: { text: chart.across, standoff: 4 } },
    yaxis: chart.bars ? { ...axis, ...byRun, showticklabels: names.length > 1 } : axis,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
  };
  Plotly.newPlot(container, traces, layout, { responsive: true, displayModeBar: false });
}

// A chart is drawn when it comes into view, so that the verdict need not wait for all of them.
document.querySelectorAll(".chart").forEach((container, index) => {
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    draw(container, shown.charts[index]);
  }, { rootMargin: "100px" });
  observer.observe(container);
});
document.querySelectorAll(".swatch").forEach((swatch, run) => (swatch.style.background = colourOf(run)));

function tokensOf(episode, measure, scale) {
  if (!episode[measure]?.length) return [episode.text];
  return episode.tokens.map((text, position) => {
    const value = episode[measure][position];
    if (value == null) return element("span", "read", text);
    const token = element("span", "token", text), strength = 0.55 * Math.min(Math.abs(value) / scale, 1);
    const tint = measure === "kl" ? "224 123 26" : value > 0 ? "26 158 119" : "209 60 60";
    token.style.background = `rgb(${tint} / ${strength})`;
    token.title = `${measure === "kl" ? "KL" : "Advantage"} ${short(value)}`;
    return token;
  });
}

function rowOf(row, measure, scale) {
  const episodes = row.episodes.map((episode) => {
    const reward = !episode.is_scored ? "" : episode.reward === null ? " · no valid reward" : ` · reward ${short(episode.reward)}`;
    const cutOff = ["length", "truncated"].includes(episode.ending) ? " · cut off" : "";
    const scores = episode.scores.map(([name, score]) => ` · ${name} ${short(score)}`).join("");
    const completion = element("div", "completion");
    tokensOf(episode, measure, scale).forEach((token) => completion.append(token));
    return element("div", "", element("div", "quiet", `${episode.label}${reward}${scores}${cutOff}`), completion);
  });
  return element("div", "row", element("div", "prompt", row.prompt), element("div", "episodes", ...episodes));
}

// One scale for all rows, which a few outliers do not set.
function scaleOf(rows, measure) {
  const values = rows.flatMap((row) => row.episodes.flatMap((episode) => episode[measure] ?? []));
  const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
  const scale = sizes[Math.floor(0.98 * sizes.length)];
  return measure === "kl" && values.length ? Math.max(scale ?? 0, 0.01) : scale; // less is rounding
}

function setUpSamples() {
  const [split, colour, search, more] = ["split", "colour", "search", "more"].map((id) => document.getElementById(id));
  let count = ROWS_AT_A_TIME;

  function show() {
    const all = shown[split.value], measure = colour.value, scale = scaleOf(all, measure);
    const hasWords = (text) => text.toLowerCase().includes(search.value.toLowerCase());
    const matching = all.filter((row) => hasWords(row.prompt) || row.episodes.some((episode) => hasWords(episode.text)));
    const legends = {
      kl: "Orange is where the policy differs from the starting model, at its darkest from",
      advantage: "Green tokens were made likelier and red ones less likely, at their darkest from",
    };
    const legend = measure === "plain" ? "" : scale ? `${legends[measure]} ${short(scale)}.` : "They have no such values.";
    document.getElementById("legend").textContent = `${matching.length} of ${all.length} prompts. ${legend}`;
    document.getElementById("rows").replaceChildren(...matching.slice(0, count).map((row) => rowOf(row, measure, scale || 1)));
    more.hidden = count >= matching.length;
  }

  // Only what was trained on has advantages.
  split.oninput = () => colour.value === "advantage" && (colour.value = "kl");
  colour.oninput = () => colour.value === "advantage" && (split.value = "training");
  document.querySelector(".controls").oninput = () => ((count = ROWS_AT_A_TIME), show());
  more.onclick = () => ((count += 2 * ROWS_AT_A_TIME), show());
  show();
  for (const { cause, count, rows } of shown.failures) {
    const examples = rows.map((row) => rowOf(row, "plain"));
    document.getElementById("failures").append(element("details", "", element("summary", "", `${count} × ${cause}`), ...examples));
  }
}

if (document.getElementById("samples")) setUpSamples();
