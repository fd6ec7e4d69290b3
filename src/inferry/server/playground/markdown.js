// Markdown as DOM nodes. HTML and images stay text, and a link leads only to the web or to mail.

import { h } from "./dom.js";

const DEEPEST = 12; // Past this nesting the rest is plain text, so no reply can overflow the stack.
const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const COMMENT = /^<!-- (.*) -->$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`\{-~])/,
    /&(?<entity>amp|lt|gt|quot);/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!)?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s\(\)]|\([^\s\(\)]*\)){1,2000})\)/,
    /(?<mark>\*{2,3}|~~)(?![\s*])(?<inner>.{1,2000}?)(?<![\s\\])\k<mark>(?!\*)/,
    /\*(?![\s*])(?<slanted>.{1,2000}?)(?<![\s\\]|[^*\\]\*)\*(?!\*)/,
    /(?<!\w)(?<line>_{1,3})(?![\s_])(?<under>.{1,2000}?)(?<![\s\\])\k<line>(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"' };

/** With `notes`, a line that is one comment shows as a note: OCR marks pictures and flags so. */
export const markdown = (text, { notes = false } = {}) =>
  blocks(text.split(/\r\n|[\n\r\u2028\u2029]/), 0, notes);

function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ 0: source, groups: found }, depth) {
  if (found.escaped) return found.escaped;
  if (found.entity) return ENTITIES[found.entity];
  if (found.code) return h("code", found.code);
  if (found.target) {
    if (found.image || !/^(https?:\/\/|mailto:)/i.test(found.target)) return source;
    const link = { href: found.target, title: found.target, target: "_blank", rel: "noreferrer" };
    return h("a", link, inline(found.label, depth));
  }
  if (found.slanted) return h("em", inline(found.slanted, depth));
  const mark = found.mark ?? found.line;
  const content = inline(found.inner ?? found.under, depth);
  if (mark === "~~") return h("del", content);
  if (mark.length === 1) return h("em", content);
  return h("strong", mark.length === 2 ? content : h("em", content));
}

/** Each reader takes its block's lines from the front of `lines`. */
function blocks(lines, depth, notes) {
  if (depth > DEEPEST) return [h("p", lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (!lines[0].trim()) lines.shift();
    else if (notes && COMMENT.test(lines[0])) nodes.push(note(lines));
    else nodes.push((readerOf(lines) ?? paragraph)(lines, depth + 1));
  }
  return nodes;
}

function readerOf([line, next = ""]) {
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const divides = next.includes("|") && cells(next).every((cell) => /^:?-+:?$/.test(cell));
  return divides && line.includes("|") ? table : null;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

const note = (lines) => h("p.note", COMMENT.exec(lines.shift())[1]);

function paragraph(lines) {
  const taken = takeWhile(lines, (line) => line.trim() && !readerOf(lines));
  return h("p", inline(taken.map((line) => line.trim()).join("\n")));
}

function code(lines) {
  const [, fence] = FENCE.exec(lines.shift());
  const closing = new RegExp(`^ {0,3}${fence[0]}{${fence.length},} *$`);
  const taken = takeWhile(lines, (line) => !closing.test(line));
  lines.shift();
  return h("pre", h("code", taken.join("\n")));
}

function heading(lines) {
  const [, marks, text] = HEADING.exec(lines.shift());
  return h(`h${Math.min(6, marks.length + 1)}`, inline(text)); // The page has its own h1.
}

function rule(lines) {
  lines.shift();
  return h("hr");
}

function quote(lines, depth) {
  const inner = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return h("blockquote", blocks(inner, depth));
}

function list(lines, depth) {
  const [, margin, start] = ITEM.exec(lines[0]);
  const indent = (line) => line.search(/\S/);
  const isInside = (line) => !line.trim() || indent(line) > margin.length + 1;
  const items = [];
  for (let match; lines.length && (match = ITEM.exec(lines[0])) && !match[2] === !start;) {
    const width = match[0].length;
    const first = lines.shift().slice(width);
    const rest = takeWhile(lines, isInside).map((line) =>
      line.slice(Math.min(indent(line), width)),
    );
    items.push(h("li", blocks([first, ...rest], depth)));
  }
  return h(start ? "ol" : "ul", { start }, items);
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function table(lines) {
  const [head, divider] = lines.splice(0, 2).map(cells);
  const side = (cell = "") => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right");
  const row = (tag, texts) =>
    h(
      "tr",
      texts.map((text, at) => h(tag, { class: side(divider[at]) }, inline(text))),
    );
  const body = takeWhile(lines, (line) => line.includes("|")).map((line) => row("td", cells(line)));
  return h("div.scroll", h("table", h("thead", row("th", head)), h("tbody", body)));
}
