for (const table of document.querySelectorAll("table.sortable")) {
  const body = table.tBodies[0];
  const heads = [...table.tHead.rows[0].cells];
  for (const head of heads) {
    head.querySelector("button").addEventListener("click", () => {
      const numeric = head.classList.contains("number");
      const before = head.getAttribute("aria-sort");
      const rising = before ? before === "descending" : !numeric;
      const cell = (row) => row.cells[head.cellIndex];
      const order = numeric
        ? (a, b) => cell(a).dataset.value - cell(b).dataset.value
        : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
      body.append(...[...body.rows].sort((a, b) => (rising ? order(a, b) : order(b, a))));
      for (const other of heads) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", rising ? "ascending" : "descending");
    });
  }
}

for (const search of document.querySelectorAll("input[data-table]")) {
  const rows = [...document.getElementById(search.dataset.table).tBodies[0].rows];
  search.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
    search.nextElementSibling.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  });
}
