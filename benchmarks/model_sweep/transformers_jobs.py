"""A tiny job for each model type in transformers' auto mappings."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from benchmarks.model_sweep.judge import Job, Tensors
from benchmarks.model_sweep.tiny_configs import VOCABULARY, Shrink, tiny_config

_MOST_PARAMETERS = 100_000_000
_TOKENS = 10
_CLASSES = 2  # A configuration's default.


def _text(config: Any, records: int) -> Tensors:
    """Return sequences of different lengths, padded on the right."""
    ids = torch.randint(5, VOCABULARY - 8, (records, _TOKENS))
    lengths = _TOKENS - torch.arange(records) % 3
    mask = torch.arange(_TOKENS) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def _tagged_text(config: Any, records: int) -> Tensors:
    return {**_text(config, records), "labels": torch.randint(_CLASSES, (records, _TOKENS))}


def _classified_text(config: Any, records: int) -> Tensors:
    return {**_text(config, records), "labels": torch.randint(_CLASSES, (records,))}


def _image_shape(config: Any) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or 64
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return getattr(config, "num_channels", 3), height, width


def _images(config: Any, records: int) -> Tensors:
    return {"pixel_values": torch.randn(records, *_image_shape(config)), "labels": torch.randint(_CLASSES, (records,))}


def _segmented_images(config: Any, records: int) -> Tensors:
    shape = _image_shape(config)
    return {"pixel_values": torch.randn(records, *shape), "labels": torch.randint(_CLASSES, (records, *shape[1:]))}


def _videos(config: Any, records: int) -> Tensors:
    frames = torch.randn(records, getattr(config, "num_frames", 4), *_image_shape(config))
    return {"pixel_values": frames, "labels": torch.randint(_CLASSES, (records,))}


def _sound(config: Any, records: int) -> Tensors:
    """Return a waveform or a spectrogram, whichever the configuration describes."""
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return {"input_features": torch.randn(records, config.num_mel_bins, 2 * config.max_source_positions)}
    if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):
        return {"input_values": torch.randn(records, config.max_length, config.num_mel_bins)}
    for name in ("feature_projection_input_dim", "input_feat_per_channel"):
        if hasattr(config, name):
            return {"input_features": torch.randn(records, 24, getattr(config, name))}
    return {"input_values": torch.randn(records, 4000)}


def _classified_sound(config: Any, records: int) -> Tensors:
    return {**_sound(config, records), "labels": torch.randint(_CLASSES, (records,))}


def _transcribed_sound(config: Any, records: int) -> Tensors:
    return {**_sound(config, records), "labels": torch.randint(5, VOCABULARY - 8, (records, 4))}


#: By auto mapping, what makes its records. A model type is judged once, in the first of these that works for it.
_TASKS: dict[str, Callable[[Any, int], Tensors]] = {
    "SEQ_TO_SEQ_CAUSAL_LM": _text,
    "MASKED_LM": _text,
    "CAUSAL_LM": _text,
    "SPEECH_SEQ_2_SEQ": _transcribed_sound,
    "IMAGE_CLASSIFICATION": _images,
    "SEMANTIC_SEGMENTATION": _segmented_images,
    "VIDEO_CLASSIFICATION": _videos,
    "AUDIO_CLASSIFICATION": _classified_sound,
    "TOKEN_CLASSIFICATION": _tagged_text,
    "SEQUENCE_CLASSIFICATION": _classified_text,
}


def _own_loss(model: nn.Module, batch: Tensors) -> Tensor:
    """Return the loss that the model computes from the labels, or else the cross-entropy of its classes."""
    output = model(**batch)
    if "loss" in output:
        return output.loss
    return F.cross_entropy(output[0], batch["labels"])


def _build(class_name: str, make_records: Callable[[Any, int], Tensors], shrink: Shrink, records: int) -> Job:
    model_class = getattr(transformers, class_name)
    config = tiny_config(model_class.config_class, shrink)
    with torch.device("meta"):
        size = sum(p.numel() for p in model_class(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"its shrunken configuration still has {size:,} parameters")
    batch = make_records(config, records)
    if "pixel_values" in batch and "pixel_values_videos" in inspect.signature(model_class.forward).parameters:
        batch["pixel_values_videos"] = batch.pop("pixel_values")
    return Job(model_class(config).float(), batch, _own_loss)


def _heads(model_type: str) -> Iterator[tuple[str, Callable[[Any, int], Tensors]]]:
    """Yield the name of each class that the auto mappings have for `model_type`, and what makes its records."""
    for task, make_records in _TASKS.items():
        names = _mapping(task).get(model_type)
        if names:
            yield names if isinstance(names, str) else names[0], make_records


def _mapping(task: str) -> dict[str, Any]:
    mapping: dict[str, Any] = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return mapping


def architectures() -> list[str]:
    """Return the model types."""
    return sorted({model_type for task in _TASKS for model_type in _mapping(task)})


def builders(model_type: str, records: int) -> list[Callable[[], Job]]:
    """Return the ways to build a job for `model_type`, in the order in which to try them."""
    return [partial(_build, *head, shrink, records) for head in _heads(model_type) for shrink in Shrink]
