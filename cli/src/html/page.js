// The parts of the report, top to bottom.

const report = JSON.parse(byId("data").textContent);
const CACHED = "var(--cached)";
const requests = sum(report.reuse.map((stretch) => stretch.requests));
const reused = sum(report.reuse.map((stretch) => stretch.reused));
const blocksIn = (owners) => counted(sum(owners.map((owner) => owner.blocks)), "block");
const colourNames = report.colour_names;

/** How much a colour's bytes rise and fall, for how much it holds; NaN if it never holds any. */
function restlessness(index) {
  const levels = report.by_op.map((sample) => sample.live[index]);
  return sum(levels.map((level, at) => Math.abs(level - (levels[at - 1] ?? 0)))) / sum(levels);
}

/** The timeline's colours from the bottom up. Restless ones go on top, where they shake no other. */
const bands = [...colourNames.keys()].filter(restlessness).sort((a, b) => restlessness(a) - restlessness(b));

const AXES = {
  op: { samples: report.by_op, length: report.ops, at: (moment) => moment.op, tick: compact },
  time: { samples: report.by_time, length: report.duration_us, at: (moment) => moment.time_us, tick: duration },
};
let axis = AXES.op;

function showHeader() {
  document.title = `${report.title} · memory report`;
  byId("title").textContent = report.title;
  byId("facts").textContent = [
    report.format,
    report.device,
    counted(report.ops, "operation"),
    counted(report.streams, "stream"),
    report.duration_us > 0 && duration(report.duration_us),
    report.is_simulated && "reserved memory, addresses and reuse are from a replay on a simulated card",
  ].filter(Boolean).join("  ·  ");

  const notice = (kind, heading, text) =>
    byId("notices").append(html("p", { class: `notice ${kind}` }, html("b", {}, heading), text));
  const [first] = report.refusals;
  if (first) {
    const later = report.refusal_count - 1;
    notice("danger", "Out of memory",
      `${first.owner ?? "The program"} asked for ${size(first.bytes)} after operation ${count(first.op)}, ` +
      `with ${size(first.live)} live.${later ? ` ${counted(later, "later request")} failed too.` : ""}`);
  }
  for (const warning of report.warnings) notice("", "Note", warning);
}

function showFigures() {
  const { peak_live: live, peak_reserved: reserved, owners_at_end: left } = report;
  const figures = [
    ["Peak live", size(live), `at operation ${count(report.peak.op)}`],
    ["Peak reserved", size(reserved), live ? `${(reserved / live).toFixed(3)} × peak live` : ""],
    ["Served from the cache", requests ? percent(reused, requests, 1) : "–", `of ${counted(requests, "request")}`],
    ["Live at the end", size(sum(left.map((owner) => owner.bytes))), `in ${blocksIn(left)}`],
  ];
  for (const [name, value, detail] of figures) {
    byId("figures").append(html("div", {}, html("dt", {}, name),
      html("dd", { class: "value" }, value), html("dd", { class: "quiet" }, detail)));
  }
}

function drawTimeline() {
  const { samples, length } = axis;
  const chart = plot("timeline", "Live and reserved memory over the run", { left: 58, top: 24, bottom: 22 });
  const max = Math.max(report.peak_live, report.peak_reserved, 1);
  const x = (position) => (chart.width * position) / length;
  const y = (bytes) => chart.height * (1 - bytes / max);
  const step = chart.width / samples.length;
  const outline = (bytesOf) =>
    `M0 ${y(bytesOf(samples[0]))}` +
    samples.map((sample, index) => `V${y(bytesOf(sample)).toFixed(1)}H${((index + 1) * step).toFixed(1)}`).join("");
  const area = (bytesOf, paint) => chart.add("path", { d: `${outline(bytesOf)}V${chart.height}H0Z`, fill: paint });

  for (const bytes of ticks(max, 6, 1024 ** unitOf(max))) chart.gridLine(y(bytes), bytes ? size(bytes, unitOf(max)) : "0");
  for (const position of ticks(length, chart.width / 110)) chart.labelBelow(x(position), position ? axis.tick(position) : "0");

  // Each band is painted down to the axis and then covered by those below it, which leaves no seams.
  area((sample) => sample.reserved, CACHED);
  for (let top = bands.length; top > 0; top--) {
    area((sample) => sum(bands.slice(0, top).map((index) => sample.live[index])), colour(bands[top - 1]));
  }
  chart.add("path", { class: "reserved", d: outline((sample) => sample.reserved) });

  for (const refusal of report.refusals) {
    chart.add("line", { class: "refusal", x1: x(axis.at(refusal)), x2: x(axis.at(refusal)), y2: chart.height });
  }
  const peakX = x(axis.at(report.peak));
  const anchor = peakX < 60 ? "start" : peakX > chart.width - 60 ? "end" : "middle";
  chart.add("circle", { class: "peak", cx: peakX, cy: y(report.peak_live), r: 4 });
  chart.add("text", { class: "callout", x: peakX, y: y(Math.max(report.peak_live, report.reserved_at_peak)) - 10, "text-anchor": anchor },
    `Peak ${size(report.peak_live)}`);

  const cursor = chart.add("line", { class: "cursor", y2: chart.height, visibility: "hidden" });
  chart.onHover((left) => {
    const { live, reserved } = samples[Math.floor(left / step)];
    const position = (length * left) / chart.width;
    fill(cursor, { x1: left, x2: left, visibility: "visible" }, []);
    return [
      [axis === AXES.op ? `Near operation ${count(position)}` : `Near ${duration(position)}`],
      ["Reserved", size(reserved)],
      ["Live", size(sum(live))],
      ...bands.toReversed().filter((index) => live[index] > 0).map((index) => [colourNames[index], size(live[index]), colour(index)]),
    ];
  }, () => cursor.setAttribute("visibility", "hidden"));

  showKey("timeline-key", [
    ["Reserved", "var(--ink)", "line"],
    ["Cached", CACHED],
    ...bands.map((index) => [colourNames[index], colour(index)]),
    ...(report.refusals.length ? [["Out of memory", "var(--danger)", "line"]] : []),
  ]);
}

function drawMap() {
  const { bytes, spans, names } = report.address_map;
  const chart = plot("map", "Blocks in reserved memory at the peak", { left: 58 });
  const rowBytes = 2 ** Math.ceil(Math.log2(Math.max(bytes / 22, 1)));
  const rows = Math.ceil(bytes / rowBytes);
  const pitch = chart.height / rows;
  const scale = chart.width / rowBytes;

  // One path a colour keeps ten thousand blocks quick to draw.
  const paths = new Map();
  const paint = (style, start, end, gap) => {
    for (let row = Math.floor(start / rowBytes); row * rowBytes < end; row++) {
      const left = Math.max(start - row * rowBytes, 0) * scale;
      const full = Math.min(end - row * rowBytes, rowBytes) * scale - left;
      const width = full > 3 ? full - gap : full;
      const rectangle = `M${left.toFixed(2)} ${Math.round(row * pitch)}h${width.toFixed(2)}v${Math.round(pitch) - 3}h${-width.toFixed(2)}z`;
      paths.set(style, (paths.get(style) ?? "") + rectangle);
    }
  };
  paint(CACHED, 0, bytes, 0);
  for (const span of spans) paint(colour(span.colour), span.offset, span.offset + span.length, 0.8);
  for (const [style, d] of paths) chart.add("path", { d, fill: style });
  for (let row = 0; row < rows; row += pitch < 20 ? 2 : 1) {
    chart.add("text", { x: -8, y: (row + 0.5) * pitch + 2, "text-anchor": "end" }, row ? size(row * rowBytes) : "0");
  }

  chart.onHover((left, top) => {
    const offset = Math.floor(top / pitch) * rowBytes + left / scale;
    if (offset >= bytes) return null;
    const index = spans.findLastIndex((span) => span.offset <= offset);
    const span = spans[index];
    const end = span ? span.offset + span.length : 0;
    if (offset >= end) return [["Cached", size((spans[index + 1]?.offset ?? bytes) - end), CACHED]];
    const name = span.blocks > 1 ? `${count(span.blocks)} small blocks` : names[span.name];
    return [[name, size(span.bytes), colour(span.colour)], ["Address", span.address]];
  });
  byId("map-summary").textContent =
    `${size(report.peak_live)} live in ${size(bytes)} reserved, in address order. A row is ${size(rowBytes)}; pale is cached.`;
}

function showOwners(id, owners) {
  const total = sum(owners.map((owner) => owner.bytes));
  for (const owner of owners) {
    const cells = [
      html("span", { class: "name", title: owner.name }, swatch(colour(owner.colour)), owner.name),
      html("span", { class: "quiet" }, counted(owner.blocks, "block")),
      html("span", { class: "amount" }, size(owner.bytes)),
      html("span", { class: "quiet share" }, percent(owner.bytes, total)),
    ];
    const row = owner.stack.length
      ? html("details", {}, html("summary", { class: "row" }, ...cells), html("pre", {}, owner.stack.join("\n")))
      : html("div", { class: "row" }, ...cells);
    const bar = html("div", { style: `width:${(100 * owner.bytes) / total}%;background:${colour(owner.colour)}` });
    byId(id).append(html("li", {}, row, html("div", { class: "bar" }, bar)));
  }
}

function drawSizes() {
  const { sizes } = report;
  const chart = plot("sizes", "Requests and bytes by size", { left: 38, top: 6, bottom: 22 });
  const all = sum(sizes.map((sizeClass) => sizeClass.requests));
  const series = [
    ["Share of requests", "var(--c7)", (sizeClass) => (100 * sizeClass.requests) / all],
    ["Share of bytes at the peak", "var(--ink)", (sizeClass) => (100 * sizeClass.bytes_at_peak) / (report.peak_live || 1)],
  ];
  const max = Math.max(...series.flatMap(([, , share]) => sizes.map(share)));
  const step = chart.width / sizes.length;
  const width = Math.min(step * 0.38, 28);
  for (const share of ticks(max, 4)) chart.gridLine(chart.height * (1 - share / max), `${share}%`);
  sizes.forEach((sizeClass, index) => {
    const middle = (index + 0.5) * step;
    series.forEach(([, paint, share], side) => {
      const height = share(sizeClass) && Math.max(1, (chart.height * share(sizeClass)) / max);
      chart.add("rect", { x: middle + (side - 1) * width, y: chart.height - height, width: width - 1, height, rx: 1.5, fill: paint });
    });
    if (index % Math.ceil(54 / step) === 0) chart.add("text", { x: middle, y: chart.height + 17, "text-anchor": "middle" }, size(sizeClass.up_to));
  });
  chart.onHover((left) => {
    const sizeClass = sizes[Math.floor(left / step)];
    return [[`Up to ${size(sizeClass.up_to)}`], ["Requests", count(sizeClass.requests)], ["Live at the peak", size(sizeClass.bytes_at_peak)]];
  });
  const small = sum(sizes.filter((sizeClass) => sizeClass.up_to <= 2 ** 20).map((sizeClass) => sizeClass.requests));
  byId("sizes-summary").textContent = `Requests by size, rounded up to a power of two. ${percent(small, all)} are 1 MiB or less.`;
  showKey("sizes-key", series.map(([name, paint]) => [name, paint]));
}

function drawReuse() {
  const { reuse } = report;
  const chart = plot("reuse", "Requests that needed pages, over the run", { left: 38, top: 6, bottom: 22 });
  const [HIT, MISS] = ["var(--c7)", "var(--accent)"];
  const missed = (stretch) => stretch.requests - stretch.reused;
  const max = Math.max(...reuse.map(missed), 1);
  const step = chart.width / reuse.length;
  for (const misses of ticks(max, 4)) chart.gridLine(chart.height * (1 - misses / max), compact(misses));
  for (const op of ticks(report.ops, chart.width / 80)) chart.labelBelow((chart.width * op) / report.ops, compact(op));
  reuse.forEach((stretch, index) => {
    if (!stretch.requests) return;
    const height = Math.max(3, (chart.height * missed(stretch)) / max);
    const paint = missed(stretch) ? MISS : HIT;
    chart.add("rect", { x: index * step + 1, y: chart.height - height, width: step - 2, height, rx: 1.5, fill: paint });
  });
  chart.onHover((left) => {
    const stretch = reuse[Math.floor(left / step)];
    return [
      [counted(stretch.requests, "request")],
      ["From the cache", count(stretch.reused), HIT],
      ["Needed pages", count(missed(stretch)), MISS],
      ["Mapped for them", size(stretch.mapped_bytes)],
    ];
  });
  byId("reuse-summary").textContent = `${counted(requests - reused, "request")} needed pages from the driver, new or moved.`;
  showKey("reuse-key", [["Requests that needed pages", MISS], ["All served from the cache", HIT]]);
}

function drawCharts() {
  for (const draw of [drawTimeline, drawMap, drawSizes, drawReuse]) draw();
}

showHeader();
showFigures();
showOwners("owners", report.owners_at_peak);
showOwners("owners-at-end", report.owners_at_end);
byId("owners-summary").textContent = report.is_grouped_by_size
  ? "The trace names no owners, so blocks are grouped by size."
  : `Who held the ${blocksIn(report.owners_at_peak)} that were live.`;
byId("end").hidden = report.owners_at_end.length === 0;
byId("axis").hidden = !report.by_time;
for (const button of byId("axis").children) {
  button.onclick = () => {
    axis = AXES[button.value];
    for (const other of byId("axis").children) other.setAttribute("aria-pressed", other === button);
    drawTimeline();
  };
}
drawCharts();
// Captions and keys take room from the charts, so the first drawing is followed by another.
const observer = new ResizeObserver(() => requestAnimationFrame(drawCharts));
for (const chart of document.querySelectorAll(".chart")) observer.observe(chart);
