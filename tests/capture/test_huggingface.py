"""Stock Hugging Face models on tiny random configs. Text has 6 tokens, so a batch of 6 has T equal to B."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dpgrad
from tests.oracle import TOLERANCE, assert_exact, assert_exact_on_draws, charging, privatize

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")

T, V = 6, 50
# These models compute their losses and some norms in float32, whatever their weights are.
FLOAT32 = TOLERANCE[torch.float32]
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def gpt2_config(**options):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    ids = {"vocab_size": V, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    return hf.GPT2Config(n_embd=8, n_layer=2, n_head=2, n_positions=16, **no_dropout, **ids | options)


def lora_llama():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=V, num_key_value_heads=1, **SMALL))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def whisper():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8)]
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(vocab_size=V, d_model=8, num_mel_bins=4, max_source_positions=5, **sizes, **ids)
    return hf.WhisperForConditionalGeneration(config)


def resnet(**options):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    return dpgrad.ModuleValidator.fix(hf.ResNetForImageClassification(config), **options)


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def t5():
    config = hf.T5Config(
        vocab_size=V, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, dropout_rate=0, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config)


def deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4}
    config = hf.DebertaV2Config(vocab_size=V, pooler_hidden_size=8, **relative, **SMALL, **NO_DROPOUT)
    return hf.DebertaV2ForSequenceClassification(config)


def wav2vec2():
    convs = {"conv_dim": (4, 4), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}
    dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop")
    options = {"apply_spec_augment": False, "ctc_loss_reduction": "mean", **dict.fromkeys(dropouts, 0.0)}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=V, num_conv_pos_embeddings=4, **convs, **options, **SMALL))


def sound(size):
    return {"input_values": torch.randn(size, 200), "labels": text(size)["labels"]}


def text(size):
    lengths = torch.tensor([3, T, 2, 5, 4, T][:size])
    mask = torch.arange(T) < lengths[:, None]
    ids = torch.randint(2, V, (size, T)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def labelled_text(size):
    return text(size) | {"labels": torch.randint(2, (size,))}


def pictures(size):
    return {"pixel_values": torch.randn(size, 3, 32, 32), "labels": torch.randint(2, (size,))}


def speech(size):
    return {"input_features": torch.randn(size, 4, 10), "labels": text(size)["labels"]}


CASES = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(gpt2_config()), text),
    "gpt2 eager attention": (lambda: hf.GPT2LMHeadModel(gpt2_config(attn_implementation="eager")), text),
    "gpt2 classifier": (lambda: hf.GPT2ForSequenceClassification(gpt2_config()), labelled_text),
    "gpt2 checkpointed": (lambda: checkpointed(hf.GPT2LMHeadModel(gpt2_config()), False), text),
    "gpt2 reentrant": (lambda: checkpointed(hf.GPT2LMHeadModel(gpt2_config()), True), text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=V, **SMALL, **NO_DROPOUT)), text),
    "bert classifier": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=V, **SMALL, **NO_DROPOUT)),
        labelled_text,
    ),
    "deberta": (deberta, labelled_text),
    "wav2vec2": (wav2vec2, sound),
    "t5": (t5, text),
    "t5 checkpointed": (lambda: checkpointed(t5(), False), text),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=V, **SMALL)), text),
    "llama lora": (lora_llama, text),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=16, **SMALL)), pictures),
    "whisper": (whisper, speech),
    "resnet": (resnet, pictures),
    "resnet frozen statistics": (lambda: resnet(freeze_batch_norm=True), pictures),
}


# What docs/architecture.md promises where a parameter does more than serve a stock layer. See tests/routes.py.
GPT2 = {"*.wpe.weight": "broadcast lookup", "*.c_*": "layer"}
GPT2_WITH_HEAD = GPT2 | {"*.wte.weight": "layer tied"}
BERT = {"*.position_embeddings.weight": "broadcast lookup"}
T5 = {
    "shared.weight": "layer tied",
    "*.relative_attention_bias.weight": "broadcast derived",
    "*layer_norm.weight": "broadcast",
}
ROUTES = {
    "gpt2": GPT2_WITH_HEAD,
    "gpt2 eager attention": GPT2_WITH_HEAD,
    "gpt2 classifier": GPT2,
    "gpt2 checkpointed": GPT2_WITH_HEAD,
    "gpt2 reentrant": GPT2_WITH_HEAD,
    "bert": BERT | {"*.word_embeddings.weight": "layer tied", "cls.predictions.bias": "layer"},
    "bert classifier": BERT,
    "deberta": BERT | dict.fromkeys(["*.pos_*_proj.*", "*.rel_embeddings.weight"], "broadcast derived"),
    "wav2vec2": {"*.parametrizations.*": "layer derived", "*.masked_spec_embed": ""},
    "t5": T5,
    "t5 checkpointed": T5,
    "llama": {"*norm.weight": "broadcast"},
    "vit": {"*.cls_token": "broadcast", "*.position_embeddings": "broadcast"},
    "whisper": {"*.embed_tokens.weight": "layer tied"},
}


def routes_of(name, size):
    routes = ROUTES.get(name, {})
    if routes is T5 and size == T:
        # Its [T, T] distances are wrongly guessed to have a row for each record, which costs time.
        return routes | {"*.relative_attention_bias.weight": "broadcast derived looped?"}
    return routes


def own_loss(keys):
    return lambda model, *tensors: model(**dict(zip(keys, tensors, strict=True))).loss


def in_float64(name, size):
    """Return a case's model, the tensors of a batch, and its loss."""
    build, make_batch = CASES[name]
    model = build().train().double()
    batch = {key: value.double() if value.is_floating_point() else value for key, value in make_batch(size).items()}
    return model, list(batch.values()), own_loss(batch)


@pytest.mark.parametrize(("size", "drawn"), [(3, True), (T, True), (T, False), (2, False), (1, True)])
@pytest.mark.parametrize("name", CASES)
def test_own_loss_is_averaged_within_each_record(name, size, drawn):
    assert_exact(*in_float64(name, size), drawn=drawn, routes=routes_of(name, size), tolerance=FLOAT32)


@pytest.mark.parametrize("name", CASES)
def test_poisson_draws_are_exact_and_charged_at_their_rate(name):
    assert_exact_on_draws(*in_float64(name, 6), routes=partial(routes_of, name), tolerance=FLOAT32)


@pytest.mark.parametrize("name", CASES)
def test_logits_keys_and_class_are_unchanged_and_an_empty_draw_is_a_step(name):
    build, make_batch = CASES[name]
    plain, batch = build().train(), make_batch(3)
    with charging(1, 1.0, drawn=False) as engine:
        model, optimizer, _ = privatize(copy.deepcopy(plain), list(batch.values()), engine=engine)
        result, expected = model(**batch), plain(**batch)
        model(**{key: value[:0] for key, value in batch.items()}).loss.backward()
        optimizer.step()
    assert (type(model), type(result)) == (type(plain), type(expected))
    assert model.state_dict().keys() == plain.state_dict().keys()
    torch.testing.assert_close(result.logits, expected.logits)
    assert all(p.grad.eq(0).all() for p in model.parameters() if p.requires_grad)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(out) if isinstance(t, torch.Tensor))])
        return out


def test_tied_embedding_is_never_copied_for_each_record():
    model, batch = hf.GPT2LMHeadModel(gpt2_config(vocab_size=4000)), text(6)
    with charging(1, 1.0, drawn=False) as engine:
        model, optimizer, _ = privatize(model, list(batch.values()), engine=engine)
        with Largest() as seen:
            model(**batch).loss.backward()
            optimizer.step()
    assert 4000 * 8 <= seen.elements <= 6 * T * 4000 < 6 * 4000 * 8


def test_generate_and_save_pretrained_work_after_training(tmp_path):
    model, batch = hf.GPT2LMHeadModel(gpt2_config()), text(4)
    model, optimizer, loader = privatize(
        model, list(batch.values()), noise=1.0, optimizer=torch.optim.AdamW(model.parameters())
    )
    for tensors in loader:
        own_loss(batch)(model, *tensors).backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    prompt = {"input_ids": batch["input_ids"][:2, :2], "max_new_tokens": 4}
    expected = hf.GPT2LMHeadModel.from_pretrained(tmp_path).generate(**prompt)
    assert torch.equal(model.generate(**prompt), expected)
    assert torch.equal(model.eval().generate(**prompt), expected)
