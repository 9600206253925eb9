"""Real architectures at full depth and tiny width, so that a step's time is the host's time.

A GPU cannot finish a step sooner than the host issues it, so these times are a floor for the full-size models on any
GPU. Each entry of DEEP_WORKLOADS builds a model, a small dataset, the expected batch size and the loss.

Each model gets its first input by position, which Opacus's `ew` mode needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dpgrad

RECORDS = 400
SMALL = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
#: The lengths that `bert` pads its batches to, one step after another.
BERT_LENGTHS = (9, 14, 6, 11, 16, 7, 12, 5, 15, 10, 13, 8)


def unchanged(batch: Sequence[Tensor], step: int) -> Sequence[Tensor]:
    return batch


@dataclass
class DeepWorkload:
    model: nn.Module
    data: list[Tensor]
    #: `loss(model, *batch)` is the mean loss, computed as the model's users do.
    loss: Callable[..., Tensor]
    #: `record_losses(model, *batch)` has one loss for each record, as Opacus's ghost clipping needs.
    record_losses: Callable[..., Tensor]
    batch_size: int = 8
    #: `prepare(batch, step)` returns what the model gets at that step. It is not timed.
    prepare: Callable[[Sequence[Tensor], int], Sequence[Tensor]] = unchanged


def language_model(model: nn.Module) -> DeepWorkload:
    def loss(model: nn.Module, ids: Tensor) -> Tensor:
        return model(ids, labels=ids).loss

    def record_losses(model: nn.Module, ids: Tensor) -> Tensor:
        logits = model(ids).logits
        return F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none").mean(1)

    return DeepWorkload(model, [torch.randint(64, (RECORDS, 6))], loss, record_losses)


def classifier(model: nn.Module, inputs: Tensor, **other_inputs: Tensor) -> DeepWorkload:
    """Return the workload of a Hugging Face model with two classes. `other_inputs` are its keyword arguments."""

    def loss(model: nn.Module, inputs: Tensor, *others: Tensor) -> Tensor:
        return model(inputs, **dict(zip([*other_inputs, "labels"], others, strict=True))).loss

    def record_losses(model: nn.Module, *batch: Tensor) -> Tensor:
        inputs, *others, labels = batch
        logits = model(inputs, **dict(zip(other_inputs, others, strict=True))).logits
        return F.cross_entropy(logits, labels, reduction="none")

    return DeepWorkload(model, [inputs, *other_inputs.values(), torch.randint(2, (RECORDS,))], loss, record_losses)


def gpt2() -> DeepWorkload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_embd=16, n_layer=12, n_head=2, n_positions=8, use_cache=False)
    return language_model(GPT2LMHeadModel(config))


def llama_lora() -> DeepWorkload:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, use_cache=False, **SMALL))
    adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return language_model(get_peft_model(base, adapters))


def bert() -> DeepWorkload:
    """Padded text with an attention mask. Both the batch size and the length change at every step."""
    from transformers import BertConfig, BertForSequenceClassification

    def cut_to_length(batch: Sequence[Tensor], step: int) -> Sequence[Tensor]:
        ids, mask, labels = batch
        length = BERT_LENGTHS[step % len(BERT_LENGTHS)]
        return ids[:, :length].contiguous(), mask[:, :length].contiguous(), labels

    longest = max(BERT_LENGTHS)
    model = BertForSequenceClassification(BertConfig(num_hidden_layers=12, max_position_embeddings=longest, **SMALL))
    lengths = torch.randint(2, longest + 1, (RECORDS, 1))
    mask = (torch.arange(longest) < lengths).long()
    ids = torch.randint(1, 64, (RECORDS, longest)) * mask  # The id of padding is 0.
    work = classifier(model, ids, attention_mask=mask)
    work.prepare = cut_to_length
    return work


def vit() -> DeepWorkload:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(num_hidden_layers=12, image_size=16, patch_size=8, **SMALL)
    return classifier(ViTForImageClassification(config), torch.randn(RECORDS, 3, 16, 16))


def resnet50() -> DeepWorkload:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(embedding_size=16, hidden_sizes=[16] * 4))
    return classifier(dpgrad.ModuleValidator.fix(model), torch.randn(RECORDS, 3, 40, 40))


def tabular() -> DeepWorkload:
    """Small enough to be bound by the host on a CPU too."""

    def loss(model: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(features), labels)

    def record_losses(model: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(features), labels, reduction="none")

    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    data = [torch.randn(20 * RECORDS, 40), torch.randint(2, (20 * RECORDS,))]
    return DeepWorkload(model, data, loss, record_losses, batch_size=128)


DEEP_WORKLOADS: dict[str, Callable[[], DeepWorkload]] = {
    build.__name__: build for build in (gpt2, llama_lora, bert, vit, resnet50, tabular)
}


def load_deep_workload(name: str) -> DeepWorkload:
    """Build a workload, the same one every time, in training mode."""
    torch.manual_seed(0)
    work = DEEP_WORKLOADS[name]()
    work.model.train()
    return work
