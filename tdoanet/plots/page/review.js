// The reviewer's marks, and the table that is saved with them.

const REVIEWS = [["not reviewed", ""], ["right", "✓"], ["wrong", "✗"], ["relabelled", "✎"]];
const [UNMARKED, RIGHT, WRONG, RELABELLED] = indices(REVIEWS);
const REVIEW_HEADINGS = ["review", "review_label"];

class Review {
  constructor(page, kept) {
    Object.assign(this, { page, kind: new Uint8Array(page.order.length), given: [...page.calls.group] });
    for (const [name, mark] of Object.entries(kept)) this.take(name, mark);
    addEventListener("storage", ({ key, newValue }) => {
      if (key?.startsWith(page.memory.prefix) && this.take(key.slice(page.memory.prefix.length), JSON.parse(newValue))) this.refresh();
    });
    for (const [id, kind] of [["right", RIGHT], ["wrong", WRONG], ["unmark", UNMARKED]]) byId(id).onclick = () => this.mark(kind);
    byId("relabel").onfocus = () => byId("labels").replaceChildren(...page.groups.map(({ name }) => new Option(name)));
    byId("relabelling").onsubmit = (event) => {
      event.preventDefault();
      const typed = byId("relabel").value.trim();
      if (!typed) return byId("relabel").focus();
      byId("relabel").blur();
      this.mark(RELABELLED, page.groups.find(({ name }) => name.toLowerCase() === typed.toLowerCase())?.name ?? typed);
    };
    byId("save-table").onclick = () => this.save();
  }

  /** Apply an entry of the page's memory. False if it is not a row's mark. */
  take(row, mark) {
    const { groups, calls, palette, filters } = this.page;
    if (!(row in this.kind && row >= 0)) return false;
    const [kind, label] = mark ?? [UNMARKED];
    if (kind === RELABELLED && !groups.some(({ name }) => name === label)) {
      groups.push({ name: label, colour: palette[groups.length % palette.length] });
      filters?.groups.add(label, "●", groups.at(-1).colour);
    }
    this.kind[row] = kind;
    calls.group[row] = kind === RELABELLED ? groups.findIndex(({ name }) => name === label) : this.given[row];
    return true;
  }

  mark(kind, label) {
    const { chosen, memory } = this.page;
    if (chosen === null) return;
    const mark = kind === UNMARKED ? null : [kind, label];
    this.take(chosen, mark);
    if (!memory.keep(chosen, mark)) say("This browser does not keep marks. Save the table before you close the page.");
    this.refresh();
  }

  /** If its mark hides the chosen row, the one after it is chosen. */
  refresh() {
    const { page } = this;
    const [chosen, place] = [page.chosen, page.shown.indexOf(page.chosen)];
    page.filters.apply();
    if (page.chosen !== null) page.details.showRow(chosen);
    else if (chosen !== null && page.shown.length) page.choose(page.shown[place % page.shown.length], true);
  }

  cells(row) {
    const [{ groups, calls }, kind] = [this.page, this.kind[row]];
    return [kind === UNMARKED ? null : REVIEWS[kind][0], kind === RELABELLED ? groups[calls.group[row]].name : null];
  }

  /** As the commands write CSV, in the table's order. Text that a spreadsheet would run gets its mark for text. */
  save() {
    const { calls, shown, title, formula } = this.page;
    const [isFormula, isNumber] = formula.map((pattern) => new RegExp(pattern));
    const written = (cell) => {
      const text = cell && isFormula.test(cell) && !isNumber.test(cell) ? `'${cell}` : (cell ?? "");
      return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
    };
    const columns = calls.table.filter(([heading]) => !REVIEW_HEADINGS.includes(heading.toLowerCase()));
    const lines = Uint32Array.from(shown).sort();
    const table = [
      [...columns.map(([heading]) => heading), ...REVIEW_HEADINGS],
      ...Array.from(lines, (row) => [...columns.map(([, cells]) => cells[row]), ...this.cells(row)]),
    ];
    // Excel takes a file for UTF-8 only if it starts with this mark.
    download(`${title}_reviewed.csv`, new Blob(["\ufeff", ...table.map((line) => `${line.map(written)}\n`)], { type: "text/csv" }));
    const hidden = this.kind.filter(Boolean).length - lines.filter((row) => this.kind[row]).length;
    say(`Saved the ${format(lines.length)} rows that are shown.${hidden ? ` The filters left out ${format(hidden)} with a mark.` : ""}`);
  }
}
