"use strict";
// What every chart needs: elements, number formats, axes and the tooltip.

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const colour = (index) => `var(--c${index})`;

/** Strings among the children become text nodes, so nothing from a trace is read as markup. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const unitOf = (bytes) => Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
const digits = (number) => String(number >= 1000 ? Math.round(number) : Number(number.toPrecision(3)));
const size = (bytes, unit = unitOf(bytes)) => `${digits(bytes / 1024 ** unit)} ${UNITS[unit]}`;
const count = (number) => Math.round(number).toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const compact = (number) => number.toLocaleString("en-US", { notation: "compact" });

function duration(us) {
  const [factor, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${digits(us / factor)} ${unit}`;
}

/** Never rounds a part to nothing or to the whole. */
function percent(part, whole, decimals = 0) {
  const step = 10 ** -decimals;
  const share = whole ? (100 * part) / whole : 0;
  if (share > 0 && share < step) return `<${step}%`;
  if (share < 100 && share > 100 - step) return `>${100 - step}%`;
  return `${share.toFixed(decimals)}%`;
}

/** About `wanted` round numbers from 0 to `max`, in whole multiples of `unit` where they can be. */
function ticks(max, wanted, unit = 1) {
  const rough = Math.max(max / wanted, 1) / unit;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power * unit;
  return Array.from({ length: Math.floor(max / step) + 1 }, (_, index) => index * step);
}

/** Empties a chart's box and gives it a drawing area, with margins for the axes. */
function plot(id, label, { left = 0, top = 0, bottom = 0 }) {
  const box = byId(id);
  const [width, height] = [box.clientWidth - left, box.clientHeight - top - bottom];
  const area = svg("g", { transform: `translate(${left} ${top})` });
  const frame = svg("svg", { width: "100%", height: "100%", role: "img", "aria-label": label }, area);
  box.replaceChildren(frame);
  const add = (...element) => area.appendChild(svg(...element));
  return {
    width,
    height,
    add,
    gridLine(y, text) {
      add("line", { class: "grid", x2: width, y1: y, y2: y });
      add("text", { x: -8, y: y + 4, "text-anchor": "end" }, text);
    },
    labelBelow(x, text) {
      const anchor = x <= 0 ? "start" : x > width - 20 ? "end" : "middle";
      add("text", { x, y: height + 17, "text-anchor": anchor }, text);
    },
    /** `describe` gets a point of the area and returns the tooltip's rows, or nothing. */
    onHover(describe, leave = () => {}) {
      const hide = () => {
        byId("tip").hidden = true;
        leave();
      };
      frame.onpointerleave = hide;
      frame.onpointermove = (event) => {
        const corner = frame.getBoundingClientRect();
        const [x, y] = [event.clientX - corner.left - left, event.clientY - corner.top - top];
        const rows = x >= 0 && x < width && y >= 0 && y < height && describe(x, y);
        if (rows) showTip(event, rows);
        else hide();
      };
    },
  };
}

const swatch = (paint, shape = "") => html("i", { class: `swatch ${shape}`, style: `background:${paint}` });

function showTip({ clientX, clientY }, rows) {
  const tip = byId("tip");
  const row = ([name, value = "", paint]) =>
    html("div", {}, html("span", {}, paint ? swatch(paint) : "", name), html("span", {}, value));
  tip.replaceChildren(...rows.map(row));
  tip.hidden = false;
  const fitsRight = clientX + tip.offsetWidth + 30 < innerWidth;
  tip.style.left = `${Math.max(4, fitsRight ? clientX + 14 : clientX - tip.offsetWidth - 14)}px`;
  tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

function showKey(id, entries) {
  const entry = ([name, paint, shape]) => html("span", { title: name }, swatch(paint, shape), name);
  byId(id).replaceChildren(...entries.map(entry));
}

