// Each pipeline task: its form, its request and its view.
//
// A field is [kind, label, first value]. `request` gets the fields' values by name, and gives the
// body's `inputs` and `parameters`. `view` gets the outputs, the values and those inputs.

import { h } from "./dom.js";
import { answers, detections, entities, predictions, scores, vectors } from "./outputs.js";

const split = (text, separator) =>
  text
    .split(separator)
    .map((each) => each.trim())
    .filter(Boolean);
const lines = (text) => split(text, "\n");

/** A number or text. An empty cell is a missing value. */
function parseCell(text) {
  if (text === "") return null;
  const number = Number(text);
  return Number.isFinite(number) ? number : text;
}

/** A table's row, written as JSON or as values between commas. */
function parseRow(line, at) {
  const isJson = line.startsWith("[") || line.startsWith("{");
  if (!isJson) return line.split(",").map((text) => parseCell(text.trim()));
  try {
    return JSON.parse(line);
  } catch (error) {
    throw new Error(`Row ${at + 1} is not valid JSON: ${error.message}`);
  }
}

const tabularTask = (purpose, draw) => ({
  purpose,
  example: "./model.onnx",
  fields: {
    rows: ["lines", "Rows, one a line: values between commas, or JSON", "5.1, 3.5, 1.4, 0.2"],
  },
  request: ({ rows }) => ({ inputs: lines(rows).map(parseRow) }),
  view: (outputs, _, rows) => predictions(rows, outputs, draw),
});

const FERRY =
  "The Star Ferry has crossed Victoria Harbour in Hong Kong since 1888. " +
  "It was founded by Dorabjee Naorojee Mithaiwala, and is now owned by Wharf Holdings.";

export const TASKS = {
  "token-classification": {
    purpose: "named entities",
    example: "dslim/bert-base-NER",
    fields: {
      text: [
        "text",
        "Text",
        "Ada Lovelace met Charles Babbage in London, long before IBM opened an office in Paris.",
      ],
      strategy: ["choice", "Aggregation", ["simple", "first", "average", "max", "none"]],
    },
    request: ({ text, strategy }) => ({
      inputs: [text],
      parameters: { aggregation_strategy: strategy },
    }),
    view: ([found], { text }) => entities(text, found),
  },
  "text-classification": {
    purpose: "text classification",
    example: "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    fields: {
      text: ["text", "Text", "The crossing was calm, and the view was wonderful."],
      pair: ["optional", "Second text, for a model that compares two"],
    },
    request: ({ text, pair }) => ({
      inputs: [pair ? { text, text_pair: pair } : text],
      parameters: { top_k: null },
    }),
    view: ([found]) => scores(found),
  },
  "zero-shot-classification": {
    purpose: "zero-shot classification",
    example: "facebook/bart-large-mnli",
    fields: {
      text: ["text", "Text", "The last boat leaves at nine, so book a cabin early."],
      labels: ["line", "Labels, between commas", "travel, cooking, politics"],
      several: ["check", "Several labels may be true"],
    },
    request: ({ text, labels, several }) => ({
      inputs: [text],
      parameters: { candidate_labels: split(labels, ","), multi_label: several },
    }),
    view: ([found]) =>
      scores(found.labels.map((label, at) => ({ label, score: found.scores[at] }))),
  },
  "question-answering": {
    purpose: "question answering",
    example: "distilbert/distilbert-base-cased-distilled-squad",
    fields: {
      question: ["line", "Question", "Who founded the ferry?"],
      context: ["text", "Context", FERRY],
      count: ["count", "Answers", 3],
    },
    request: ({ question, context, count }) => ({
      inputs: [{ question, context }],
      parameters: { top_k: count },
    }),
    view: ([found], { context }) => answers(context, found),
  },
  "feature-extraction": {
    purpose: "embeddings",
    example: "sentence-transformers/all-MiniLM-L6-v2",
    fields: {
      texts: [
        "lines",
        "Texts, one a line",
        "A boat crosses the river.\nThe ferry sails to the far bank.\nInterest rates rose.",
      ],
    },
    request: ({ texts }) => ({ inputs: lines(texts) }),
    view: (outputs, _, texts) => vectors(texts, outputs),
  },
  "text-ranking": {
    purpose: "reranking",
    example: "cross-encoder/ms-marco-MiniLM-L6-v2",
    fields: {
      query: ["line", "Query", "How long does the crossing take?"],
      documents: [
        "lines",
        "Documents, one a line",
        "Tickets are sold at the pier.\nThe crossing takes ten minutes.\nBicycles travel free.",
      ],
    },
    request: ({ query, documents }) => ({ inputs: [{ query, documents: lines(documents) }] }),
    view([found], _, [{ documents }]) {
      const label = ({ index, truncated }) => (truncated ? "(shortened) " : "") + documents[index];
      return scores(found.map((each) => ({ label: label(each), score: each.score })));
    },
  },
  "image-classification": {
    purpose: "image classification",
    example: "google/vit-base-patch16-224",
    extra: "torch",
    fields: { picture: ["picture", "Image"], count: ["count", "Labels", 5] },
    request: ({ picture, count }) => ({ inputs: [picture.url], parameters: { top_k: count } }),
    view: ([found]) => scores(found),
  },
  "object-detection": {
    purpose: "object detection",
    example: "facebook/detr-resnet-50",
    extra: "vision",
    fields: { picture: ["picture", "Image"], threshold: ["share", "Threshold", 0.5] },
    request: ({ picture, threshold }) => ({ inputs: [picture.url], parameters: { threshold } }),
    view: ([found], { picture }) => detections(picture, found),
  },
  "tabular-classification": tabularTask("tabular classification", scores),
  "tabular-regression": tabularTask("tabular regression", (found) =>
    h(
      "p.value",
      [found]
        .flat()
        .map((value) => Number(value?.toPrecision(6)))
        .join(", "),
    ),
  ),
};
