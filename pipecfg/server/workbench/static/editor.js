// Ace, set up for a config.

import { lastWord } from "./completion.js";
import { h } from "./dom.js";

ace.config.set("useStrictCSP", true);

const Range = ace.require("ace/range").Range;

function yamlMode() {
  const mode = new (ace.require("ace/mode/yaml").Mode)();
  const byBrackets = mode.getNextLineIndent.bind(mode);
  mode.getNextLineIndent = (state, line, tab) => {
    const [, lead] = line.match(/^(\s*(?:-\s+)*)[^\s#][^#]*:\s*(?:#.*)?$/) ?? [];
    return lead === undefined ? byBrackets(state, line, tab) : " ".repeat(lead.length) + tab;
  };
  return mode;
}

// A suggestion's `edit` may replace more than the word at the cursor, and leave the cursor `back` from its end.
function insertMatch(editor, { value, edit }) {
  const { row, column } = editor.getCursorPosition();
  const line = editor.session.getLine(row);
  const [before, after] = [line.slice(0, column), line.slice(column)];
  const { start = column - lastWord(before).length, end = column, text = value, back = 0 } = edit?.(before, after) ?? {};
  editor.selection.moveTo(row, editor.session.replace(new Range(row, start, row, end), text).column - back);
}

export function createEditor(text, { complete, onGutter, onFocus }) {
  const editor = ace.edit(h("div.editor"), {
    value: text,
    useWorker: false,
    mode: yamlMode(),
    theme: { cssClass: "ace-pipecfg" },
    tabSize: 2,
    fontSize: 13,
    wrap: true,
    showPrintMargin: false,
    showFoldWidgets: false,
    enableKeyboardAccessibility: true,
    textInputAriaLabel: "The pipeline's YAML",
    enableBasicAutocompletion: true,
    enableLiveAutocompletion: true,
  });
  editor.renderer.setScrollMargin(8, 8);
  editor.completers = [{
    identifierRegexps: [/[\p{L}\p{N}_]/u],
    triggerCharacters: [":", "{", "/"],
    getCompletions: async (_editor, session, { row, column }, _prefix, done) =>
      done(null, (await complete([...session.getLines(0, row).slice(0, row), session.getLine(row).slice(0, column)]))
        .map((each) => ({ ...each, completer: { insertMatch } }))),
  }];
  // A list that opened by itself has nothing selected, so that Enter starts a new line.
  const completer = ace.require("ace/autocomplete").Autocomplete.for(editor);
  Object.defineProperty(completer, "autoSelect", { get: () => !completer.autoShown, set() {} });
  editor.on("focus", onFocus);
  editor.on("guttermousedown", (event) => {
    event.stop();
    onGutter(event.getDocumentPosition().row + 1);
  });
  const { session } = editor;
  let faultMarks = [];
  let stepMark;

  return {
    element: editor.container,
    text: () => editor.getValue(),
    setText: (newer) => editor.setValue(newer, -1),
    line: () => editor.getCursorPosition().row + 1,
    onChange: (listener) => editor.on("change", listener),
    destroy: () => editor.destroy(),

    goTo(line) {
      editor.gotoLine(line, Infinity);
      editor.focus();
    },

    markStep(step) {
      session.removeMarker(stepMark);
      if (!step?.line) return;
      stepMark = session.addMarker(new Range(step.line - 1, 0, step.last_line - 1, Infinity), "step-mark", "fullLine");
      editor.renderer.scrollCursorIntoView({ row: step.line - 1, column: 0 }, 0.5);
    },

    markFaults(faults) {
      const placed = faults.filter((fault) => fault.line).map((fault) => ({ row: fault.line - 1, text: fault.message }));
      session.setAnnotations(placed.map((each) => ({ ...each, type: "error" })));
      faultMarks.forEach((mark) => session.removeMarker(mark));
      faultMarks = placed.map(({ row }) => {
        const line = session.getLine(row);
        return session.addMarker(new Range(row, Math.max(0, line.search(/\S/)), row, line.length), "fault-mark", "text");
      });
    },
  };
}
