"""The kinds of model that no backend runs, so that a refusal can say what a model is."""

import re

from inferry.checkpoints.folder import CONFIG, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import UnsupportedModelError

ADAPTER_CONFIG = "adapter_config.json"

SPEECH_RECOGNITION = "a speech recognition model"
SPEECH_SYNTHESIS = "a text-to-speech model"
AUDIO = "an audio model"
SEGMENTATION = "an image segmentation model"
DEPTH = "a depth estimation model"
VIDEO = "a video model"
FORECASTING = "a time series model"
TEXT_TO_TEXT = "an encoder-decoder model, as for translation or summaries"
JOINT_EMBEDDING = "a model that embeds images and text together"

# By a pattern for the name of its class in transformers.
BY_CLASS = {
    r"Whisper(Model|ForConditionalGeneration)|ForCTC|ForSpeechToText|ForSpeechSeq2Seq|"
    r"^(Speech2Text|Moonshine|SpeechEncoderDecoder|Parakeet)": SPEECH_RECOGNITION,
    r"ForTextToSpeech|ForTextToWaveform|^(Vits|Bark)Model|^(Dia|Csm|ParlerTTS)ForCond": (
        SPEECH_SYNTHESIS
    ),
    r"ForAudio|ForXVector|^(Wav2Vec2|Hubert|WavLM|Encodec|Mimi|Clap)|^Musicgen\w*ForCond": AUDIO,
    r"For(Semantic|Instance|Universal)Segmentation|^Sam\w*Model": SEGMENTATION,
    r"ForDepthEstimation": DEPTH,
    r"ForVideoClassification": VIDEO,
    r"^(Chronos|PatchTS|TimeSeries|TimesFm|Autoformer|Informer)": FORECASTING,
    r"^MarianMT|^(U?M?T5|LongT5|M?Bart|Pegasus|M2M100|LED|FSMT)ForCond": TEXT_TO_TEXT,
    r"^(CLIP|Siglip2?)Model$": JOINT_EMBEDDING,
}
BY_GGUF_ARCHITECTURE = {
    "whisper": SPEECH_RECOGNITION,
    "wavtokenizer-dec": "the vocoder of a text-to-speech model",
    "clip": "the vision projector (mmproj) of another model",
    "t5": TEXT_TO_TEXT,
    **dict.fromkeys(("flux", "sd1", "sdxl", "sd3"), "a part of a diffusion model, as GGUF"),
    **dict.fromkeys(("wan", "ltxv", "hyvid"), VIDEO),
}
# By the task that its page on the hub names. This is for those that have no config.json to tell.
BY_HUB_TASK = {
    "automatic-speech-recognition": SPEECH_RECOGNITION,
    "text-to-speech": SPEECH_SYNTHESIS,
    **dict.fromkeys(("text-to-audio", "audio-to-audio", "audio-classification"), AUDIO),
    "voice-activity-detection": AUDIO,
    **dict.fromkeys(("image-segmentation", "mask-generation"), SEGMENTATION),
    "depth-estimation": DEPTH,
    **dict.fromkeys(("text-to-video", "image-to-video", "video-classification"), VIDEO),
    "time-series-forecasting": FORECASTING,
    "zero-shot-image-classification": JOINT_EMBEDDING,
}


def refuse_other_kind(checkpoint: Checkpoint) -> None:
    """It needs only config.json, or a GGUF file's header."""
    kind = _kind_of(checkpoint)
    if kind:
        raise refusal(checkpoint.source, kind)


def refusal(source: str, kind: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{source} is {kind}, which Inferry does not run; it runs models for chat, embeddings, "
        "reranking, classification, OCR and image generation"
    )


def _kind_of(checkpoint: Checkpoint) -> str | None:
    if isinstance(checkpoint, GgufCheckpoint):
        return BY_GGUF_ARCHITECTURE.get(checkpoint.architecture)
    if checkpoint.is_onnx:  # Its inputs and outputs decide, whatever lies beside it.
        return None
    if ADAPTER_CONFIG in checkpoint.listing and CONFIG not in checkpoint.listing:
        return "a LoRA adapter without its base model"
    classes = checkpoint.config.get("architectures")
    name = str(classes[0])[:200] if isinstance(classes, list) and classes else ""
    for pattern, kind in BY_CLASS.items():
        if re.search(pattern, name):
            return kind
    return None
