"""Tiny encoders that transformers builds, and their ONNX exports."""

import functools
import re
import warnings

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.support import PROSE, twins

SENTENCES = [
    each for each in re.split(r"(?<=\.) ", " ".join(PROSE.split())) if 20 < len(each) < 160
]
TEXTS = [*SENTENCES[:9], "Hi", "", "Élan in 東京, and [SEP] too"]
SHAPE = {
    "hidden_size": 40,  # No multiple of 32, so that padding is exercised.
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
ENTITIES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NLI = ["contradiction", "neutral", "entailment"]


def photo(name="china.jpg"):
    """One of scikit-learn's two sample photographs."""
    return Image.fromarray(load_sample_image(name))


@functools.cache
def word_pieces():
    words = sorted(set(re.findall(r"[a-z]{2,6}\b", " ".join(SENTENCES[:60]))))
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return [*specials, *letters, *(f"##{each}" for each in letters + words), *words, "東", "京"]


def save(folder, model_type="bert", head="", labels=None, length=128, **fields):
    vocabulary = {piece: token for token, piece in enumerate(word_pieces())}
    tokenizer = transformers.BertTokenizer(vocabulary, model_max_length=length)
    if labels:
        fields["id2label"] = dict(enumerate(labels))
        fields["label2id"] = {label: index for index, label in enumerate(labels)}
    fields = SHAPE | {"vocab_size": len(vocabulary), "pad_token_id": 0} | fields
    fields["hidden_dim"] = fields["intermediate_size"]
    # RoBERTa counts its positions from one past the padding token's id.
    fields["max_position_embeddings"] = length + 1 if "roberta" in model_type else length
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(
        transformers.AutoConfig.for_model(model_type, **fields)
    )
    twins.disturb(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_seeing(folder, family):
    torch.manual_seed(0)
    labels = {"id2label": {index: f"thing {index}" for index in range(7)}}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    if family == "vit":
        config = transformers.ViTConfig(image_size=32, patch_size=8, **SHAPE, **labels)
        model = transformers.ViTForImageClassification(config)
        pictures = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    elif family == "resnet":
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(**stages, **labels)
        )
        pictures = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    else:
        sizes = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
        }
        backbone = transformers.ResNetConfig(**stages, out_features=["stage2"])
        config = transformers.DetrConfig(
            backbone_config=backbone, d_model=32, num_queries=12, init_std=0.3, **sizes, **labels
        )
        model = transformers.DetrForObjectDetection(config)
        pictures = transformers.DetrImageProcessorPil(
            size={"shortest_edge": 48, "longest_edge": 70}
        )
    model.save_pretrained(folder)
    pictures.save_pretrained(folder)
    return folder


def load(folder):
    kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager").eval()


def export(folder, name="onnx/model.onnx", fixed=False):
    """Adds an ONNX copy, with the names that Optimum gives inputs and outputs."""
    model = load(folder)
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = dict(
            tokenizer(["a b", "c"], padding="max_length", max_length=24, return_tensors="pt")
        )
        axes = {0: "batch", 1: "sequence"}
    else:
        inputs = {"pixel_values": torch.zeros(2, 3, 32, 32)}
        axes = {0: "batch", 2: "height", 3: "width"}
    usual = ("logits", "pred_boxes", "start_logits", "end_logits")
    outputs = [each for each in model(**inputs) if each in usual] or ["last_hidden_state"]

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            result = self.model(**dict(zip(inputs, tensors, strict=True)))
            return tuple(result[each] for each in outputs)

    wrapper = Wrapper().eval()
    wrapper.model = model
    (folder / name).parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            wrapper,
            tuple(inputs.values()),
            folder / name,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=None if fixed else dict.fromkeys(inputs, axes),
            dynamo=False,
        )
    return folder


def assert_same(found, expected, tolerance, skip=()):
    """Labels, spans and order are equal, and scores are close."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - set(skip):
            assert_same(found[key], expected[key], tolerance, skip)
    elif isinstance(expected, list):
        assert len(found) == len(expected), (found, expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, tolerance, skip)
    elif isinstance(expected, float | np.floating):
        assert abs(found - expected) <= tolerance
    else:
        assert found == expected


def best_answer(model, tokenizer, question, context, length=384, stride=128):
    """Tries every span of up to 15 tokens in the tokenizer's own windows."""
    options = {"truncation": "only_second", "max_length": length, "stride": stride}
    windows = tokenizer(question, context, return_overflowing_tokens=True, **options)
    answers = []
    for index, window in enumerate(windows.encodings):
        with torch.no_grad():
            output = model(
                **{
                    name: torch.tensor([windows[name][index]])
                    for name in ("input_ids", "token_type_ids")
                    if name in windows
                }
            )
        inside = [at for at, part in enumerate(window.sequence_ids) if part == 1]
        mask = torch.full([len(window)], -torch.inf).index_fill(0, torch.tensor([0, *inside]), 0)
        first, last = ((each[0] + mask).softmax(0).tolist() for each in output.values())
        score, start, end = max(
            (first[a] * last[b], a, b) for a in inside for b in inside if 0 <= b - a < 15
        )
        whole = tokenizer(question, context).encodings[0]
        start = whole.word_to_chars(window.word_ids[start], 1)[0]
        end = whole.word_to_chars(window.word_ids[end], 1)[1]
        answers.append({"score": score, "start": start, "end": end, "answer": context[start:end]})
    return max(answers, key=lambda answer: answer["score"])


def best_window(folder, query, document):
    """A cross-encoder's best score among the tokenizer's own windows, which overlap by half."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load(folder)
    room = tokenizer.model_max_length - len(tokenizer(query, "a")["input_ids"]) + 1
    options = {"truncation": "only_second", "stride": room // 2, "padding": True}
    windows = tokenizer(query, document, return_overflowing_tokens=True, **options)
    assert len(windows.pop("overflow_to_sample_mapping")) > 2
    with torch.no_grad():
        return float(model(**windows.convert_to_tensors("pt")).logits.max().sigmoid())
