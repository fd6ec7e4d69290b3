// Each pipeline task: its form, its request and its view.
//
// `names` is a pattern for the names of its models, by which one that is not here yet is judged.
// A field is [kind, label, first value]. `request` gets the fields' values by name, and gives the
// body's `inputs` and `parameters`. `view` gets the outputs, the values and those inputs.

import { answers, detections, entities, numbers, predictions, scores, vectors } from "./outputs.js";

const split = (text, separator) =>
  text
    .split(separator)
    .map((each) => each.trim())
    .filter(Boolean);

function atLeastOne(noun, items) {
  if (!items.length) throw new Error(`Give at least one ${noun}.`);
  return items;
}

const lines = (text) => atLeastOne("line", split(text, "\n"));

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
  } catch {
    throw new Error(`Row ${at + 1} begins as JSON does, but is not valid JSON.`);
  }
}

const tabularTask = (title, purpose, draw) => ({
  title,
  purpose,
  example: "./model.onnx",
  fields: {
    rows: ["lines", "Rows, one a line: values between commas, or JSON", "5.1, 3.5, 1.4, 0.2"],
  },
  request: ({ rows }) => ({ inputs: lines(rows).map(parseRow) }),
  view: (outputs, _, rows) => predictions(rows, outputs, draw),
});

const AGGREGATIONS = {
  simple: "Neighbours with the same label",
  first: "Whole words, by their first token",
  average: "Whole words, by their tokens' mean",
  max: "Whole words, by their surest token",
  none: "Not at all",
};

const FERRY =
  "The Star Ferry has crossed Victoria Harbour in Hong Kong since 1888. " +
  "It was founded by Dorabjee Naorojee Mithaiwala, and is now owned by Wharf Holdings.";

export const TASKS = {
  "token-classification": {
    title: "Find names in a text",
    purpose: "named entities",
    names: /\bner\b|_ner\b/i,
    example: "dslim/bert-base-NER",
    fields: {
      text: [
        "text",
        "Text",
        "Ada Lovelace met Charles Babbage in London, long before IBM opened an office in Paris.",
      ],
      strategy: ["choice", "How tokens are joined", AGGREGATIONS],
    },
    request: ({ text, strategy }) => ({
      inputs: [text],
      parameters: { aggregation_strategy: strategy },
    }),
    view: ([found], { text }) => entities(text, found),
  },
  "text-classification": {
    title: "Classify a text",
    purpose: "text classification",
    names: /sst-?2|sentiment|emotion/i,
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
    title: "Classify by your own labels",
    purpose: "zero-shot classification",
    names: /nli\b|zero-?shot/i,
    example: "facebook/bart-large-mnli",
    fields: {
      text: ["text", "Text", "The last boat leaves at nine, so book a cabin early."],
      labels: ["line", "Labels, between commas", "travel, cooking, politics"],
      several: ["check", "Several labels may be true"],
    },
    request: ({ text, labels, several }) => ({
      inputs: [text],
      parameters: {
        candidate_labels: atLeastOne("label", split(labels, ",")),
        multi_label: several,
      },
    }),
    view: ([found]) =>
      scores(found.labels.map((label, at) => ({ label, score: found.scores[at] }))),
  },
  "question-answering": {
    title: "Answer from a passage",
    purpose: "question answering",
    names: /squad/i,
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
    title: "Compare texts by embeddings",
    purpose: "embeddings",
    names:
      /^(?!.*(rerank|cross-encoder)).*(embed|sentence-transformers|minilm|mpnet|bge-|gte-|e5-)/i,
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
    title: "Rank documents for a query",
    purpose: "reranking",
    names: /rerank|ms-marco/i,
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
    title: "Classify a picture",
    purpose: "image classification",
    names: /^(?!.*detr).*(\bvit-|resnet|convnext|mobilenet)/i,
    example: "google/vit-base-patch16-224",
    extra: "torch",
    fields: { picture: ["picture", "Image"], count: ["count", "Labels", 5] },
    request: ({ picture, count }) => ({ inputs: [picture.url], parameters: { top_k: count } }),
    view: ([found]) => scores(found),
  },
  "object-detection": {
    title: "Find objects in a picture",
    purpose: "object detection",
    names: /detr|yolo/i,
    example: "facebook/detr-resnet-50",
    extra: "vision",
    fields: { picture: ["picture", "Image"], threshold: ["share", "Threshold", 0.5] },
    request: ({ picture, threshold }) => ({ inputs: [picture.url], parameters: { threshold } }),
    view: ([found], { picture }) => detections(picture, found),
  },
  "tabular-classification": tabularTask("Classify a table's rows", "classifying rows", scores),
  "tabular-regression": tabularTask("Predict a number for each row", "regression", numbers),
};
