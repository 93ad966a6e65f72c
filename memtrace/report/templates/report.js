// Names come from the traced program. They reach the page only as text nodes and titles.
"use strict";

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

const count = new Intl.NumberFormat("en").format;

function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  if (!power) return `${Math.round(value)} B`;
  return `${(value / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB`;
}

function flameGraph() {
  const ROW_HEIGHT = 20;
  // Widths are parts of the graph's. A zoom shows what these limits leave out.
  const [NARROWEST, NARROWEST_LABELLED, MOST_BOXES] = [0.001, 0.02, 3000];
  const nodes = data.nodes.map(([, number, weights]) => {
    const [name, own] = data.names[number];
    return { name, own, weights, children: [] };
  });
  nodes.slice(1).forEach((node, index) => {
    node.parent = nodes[data.nodes[index + 1][0]];
    node.parent.children.push(node);
  });
  const root = nodes[0];
  let weight = data.weights.indexOf(data.firstWeight);
  let focus = root;

  const query = () => $("search").value.toLowerCase();
  const matches = (node) => query() && node !== root && node.name.toLowerCase().includes(query());
  const share = (value) => {
    const amount = data.weights[weight] === "allocations" ? count(value) : bytes(value);
    return `${amount} (${((100 * value) / (root.weights[weight] || 1)).toFixed(1)}%)`;
  };
  const matchedWeight = (node) =>
    matches(node)
      ? node.weights[weight]
      : node.children.reduce((sum, child) => sum + matchedWeight(child), 0);

  function layOut() {
    const places = [];
    function descend(node, row, left, width) {
      places.push({ node, row, left, width, above: false });
      for (const child of node.children.sort((a, b) => b.weights[weight] - a.weights[weight])) {
        const part = child.weights[weight] / focus.weights[weight];
        if (!(part >= NARROWEST)) break;
        descend(child, row + 1, left, part);
        left += part;
      }
    }
    const callers = [];
    for (let node = focus.parent; node; node = node.parent) callers.unshift(node);
    callers.forEach((node, row) => places.push({ node, row, left: 0, width: 1, above: true }));
    descend(focus, callers.length, 0, 1);
    return places.sort((a, b) => b.width - a.width || a.row - b.row).slice(0, MOST_BOXES);
  }

  function box({ node, row, left, width, above }) {
    const title = `${node.name}: ${share(node.weights[weight])}`;
    const label = node === root ? title : width < NARROWEST_LABELLED ? "" : node.name;
    const added = element("div", label, { title, onclick: () => zoom(node) });
    added.classList.toggle("own", node.own);
    added.classList.toggle("match", Boolean(matches(node)));
    added.classList.toggle("above", above);
    added.style.cssText = `top:${row * ROW_HEIGHT}px;left:${left * 100}%;width:${width * 100}%`;
    return added;
  }

  function draw() {
    const places = layOut();
    $("graph").replaceChildren(...places.map(box));
    $("graph").style.height = `${Math.max(...places.map(({ row }) => row + 1)) * ROW_HEIGHT}px`;
    $("matched").textContent = query() ? `Matched ${share(matchedWeight(root))}` : "";
    $("unzoom").hidden = focus === root;
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === weight));
  }

  function zoom(node) {
    focus = node;
    draw();
  }

  const buttons = data.weights.map((name, index) => {
    const choose = () => {
      weight = index;
      zoom(focus.weights[weight] ? focus : root);
    };
    return element("button", name, { onclick: choose });
  });
  $("weights").append(...buttons);
  $("search").oninput = draw;
  $("unzoom").onclick = () => zoom(root);
  draw();
}

function heapOverTime() {
  const COLOURS = ["#7b8794", "#e8710a", "#2f7de1", "#1e9e54", "#d13c8c", "#8f63e0", "#b59a00"];
  const [LEFT, RIGHT, TOP, BOTTOM] = [70, 970, 10, 195];
  const chart = $("chart");
  if (data.seconds.length < 2) {
    chart.replaceWith(element("p", "The run was too short to plot.", { className: "muted" }));
    return;
  }
  function add(tag, attributes, text = "") {
    const added = document.createElementNS(chart.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) added.setAttribute(name, value);
    added.textContent = text;
    return chart.appendChild(added);
  }
  const [first, last] = [data.seconds[0], data.seconds.at(-1)];
  const highest = Math.max(1, ...data.series.flatMap(([, values]) => values));
  const x = (seconds) => LEFT + ((RIGHT - LEFT) * (seconds - first)) / (last - first || 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / highest;
  for (const part of [0, 0.25, 0.5, 0.75, 1]) {
    const [level, time] = [y(highest * part), first + (last - first) * part];
    add("line", { x1: LEFT, x2: RIGHT, y1: level, y2: level });
    add("text", { x: LEFT - 6, y: level + 4, "text-anchor": "end" }, bytes(highest * part));
    const label = `${Number(time.toPrecision(3))} s`;
    add("text", { x: x(time), y: BOTTOM + 18, "text-anchor": "middle" }, label);
  }
  data.series.forEach(([name, values], index) => {
    const points = values.map((value, at) => `${x(data.seconds[at] ?? last)},${y(value)}`);
    add("polyline", { points: points.join(" "), stroke: COLOURS[index] });
    $("legend").appendChild(element("span", name)).style.borderColor = COLOURS[index];
  });
}

function siteTable() {
  const MOST_ROWS = 200;
  const error = (site) => (site.error === null ? "" : ` ± ${bytes(site.error)}`);
  const columns = [
    ["name", "Site", (site) => site.name],
    ["live", "Live", (site) => bytes(site.live) + error(site)],
    ["blocks", "Blocks", (site) => count(site.blocks)],
    ["peak", "At peak", (site) => bytes(site.peak)],
    ["leaked", "Leaked", (site) => bytes(site.leaked)],
    ["allocations", "Allocations", (site) => count(site.allocations)],
  ];
  if (data.sites.some((site) => site.trend)) columns.push(["trend", "Verdict", (s) => s.trend]);
  let [order, direction] = [data.firstWeight, -1];

  function row(site) {
    const added = element("tr");
    added.append(...columns.map(([, , text]) => element("td", text(site))));
    const cell = added.firstChild;
    if (site.holder) cell.append(element("div", site.holder, { className: "muted" }));
    added.onclick = () => {
      if (!getSelection().isCollapsed) return;
      if (cell.querySelector("ol")) return cell.querySelector("ol").remove();
      const stack = cell.appendChild(element("ol", "", { className: "stack" }));
      stack.append(...site.stack.map((line) => element("li", data.lines[line])));
    };
    return added;
  }

  function draw() {
    const query = $("filter").value.toLowerCase();
    const hits = data.lines.map((line) => line.toLowerCase().includes(query));
    const sites = data.sites.filter((site) => !query || site.stack.some((line) => hits[line]));
    sites.sort((a, b) => direction * ((a[order] > b[order]) - (a[order] < b[order])));
    $("rows").replaceChildren(...sites.slice(0, MOST_ROWS).map(row));
    $("site-count").textContent =
      `${count($("rows").children.length)} of ${count(data.siteCount)} sites. ` +
      "Click one for its stack.";
    columns.forEach(([key], index) => {
      const state = key !== order ? "none" : direction < 0 ? "descending" : "ascending";
      $("columns").children[index].setAttribute("aria-sort", state);
    });
  }

  for (const [key, title] of columns) {
    const sort = () => {
      [order, direction] = [key, key === order ? -direction : key === "name" ? 1 : -1];
      draw();
    };
    $("columns").appendChild(element("th", "", { onclick: sort })).append(element("button", title));
  }
  $("filter").oninput = draw;
  draw();
}

flameGraph();
heapOverTime();
siteTable();
