// The page's controls. FIGURES, DARK and CONDITIONS come from page.py.

// Tables sort by any column: numbers by their values, the largest first. Cells with nothing to sort by stay last.
const collator = new Intl.Collator("en", { numeric: true });
for (const table of document.querySelectorAll("table.sortable")) {
  const headers = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  for (const row of body.rows) {
    headers.forEach((header, column) => (row.cells[column].dataset.title = header.textContent));
  }
  headers.forEach((header, column) => {
    header.querySelector("button").onclick = () => {
      const hasNumbers = header.classList.contains("number");
      const before = header.getAttribute("aria-sort");
      const ascending = before ? before === "descending" : !hasNumbers;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", ascending ? "ascending" : "descending");

      const byValue = hasNumbers || header.textContent === "#";
      const key = (row) => (byValue ? row.cells[column].dataset.value : row.cells[column].textContent);
      const compare = byValue ? (a, b) => a - b : collator.compare;
      const rows = [...body.rows];
      const sorted = rows.filter(key).sort((a, b) => (ascending ? 1 : -1) * compare(key(a), key(b)));
      body.append(...sorted, ...rows.filter((row) => !key(row)));
    };
  });
}

// The filter keeps the rows that hold all its words. A row also holds the conditions that stand above its table,
// and each of its settings as key=value.
const filter = document.querySelector("#cases input");
function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const withTitle = (cell) => `${CONDITIONS.includes(cell.dataset.title) ? cell.dataset.title : ""} ${cell.textContent}`;
  for (const table of document.querySelectorAll(".table")) {
    const above = [document.getElementById("shared"), table.querySelector("h3")].map((line) => line?.textContent);
    const rows = [...table.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const text = [...above, ...[...row.cells].map(withTitle)].join(" ").toLowerCase();
      const settings = row.dataset.settings.split(" ");
      const hasSetting = (word) => settings.some((setting) => setting === word || setting.endsWith(`.${word}`));
      row.hidden = !words.every((word) => text.includes(word) || (word.includes("=") && hasSetting(word)));
    }
    table.hidden = rows.every((row) => row.hidden);
  }
  document.getElementById("no-match").hidden = Boolean(document.querySelector("#cases .table:not([hidden])"));
}
filter.oninput = applyFilter;
// After Back, a browser puts the text in again once the page has loaded, and sends no event for it.
addEventListener("pageshow", () => setTimeout(applyFilter));

// MLflow shows the page in a sandboxed frame, which may neither follow a link nor save a file.
const isSandboxed = window.self !== window.top && window.origin === "null";
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.onclick = (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  };
}

const darkScreen = matchMedia("screen and (prefers-color-scheme: dark)");
function drawFigures() {
  const themed = (key, value) => (darkScreen.matches && typeof value === "string" && value[0] === "#" && DARK[value]) || value;
  for (const figure of JSON.parse(JSON.stringify(FIGURES), themed)) {
    const options = { displayModeBar: false, responsive: true };
    Plotly.newPlot(figure.name, figure.data, { ...figure.layout, dragmode: false }, options);
  }
}
darkScreen.onchange = drawFigures;
drawFigures();

// A saved figure is always light.
for (const button of document.querySelectorAll("button[data-figure]")) {
  button.onclick = async () => {
    const { figure: name, format } = button.dataset;
    const { data, saved_layout: layout, file_name: filename } = FIGURES.find((figure) => figure.name === name);
    const figure = structuredClone({ data, layout });
    const options = { format, filename, width: layout.width, height: layout.height, scale: format === "png" ? 3 : 1 };
    if (!isSandboxed) {
      return Plotly.downloadImage(figure, options);
    }
    const note = Object.assign(document.createElement("p"), { className: "note to-save" });
    const image = Object.assign(new Image(), { src: await Plotly.toImage(figure, options), alt: filename });
    note.append(`This frame cannot save files. Right-click this ${format.toUpperCase()} to save it:`, image);
    document.querySelector(".to-save")?.remove();
    document.getElementById(name).parentElement.before(note);
  };
}
