"""Tiny random Hugging Face language models whose tokens are characters. models/tiny_vision.py has those that see."""

from pathlib import Path

import torch

from common.data.choose_subwords import choose_subwords
from common.models.pretrained import pretrained_generator

CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<turn>system:be kind</turn>{% endif %}"
    "{% for message in messages %}<turn>{{ message.role }}:{{ message.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)

# Families, each with the settings that its tiny model needs.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "llama": {},
    "qwen3": {"head_dim": 4},
    "qwen3_5_text": {
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gemma2": {"head_dim": 4, "sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 1},
    "phi3": {
        "pad_token_id": 0,
        "original_max_position_embeddings": 40,  # which the longest prompt passes, and the others' outputs
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 8.0]},
    },
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.5},
    "gpt2": {},
    "mistral": {},
    "gpt_oss": {"head_dim": 4, "sliding_window": 6, **EXPERTS},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "bloom": {},
    "mamba": {"state_size": 4},
}
ENCODER_DECODERS = ["t5", "bart"]
SIDES = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
BERT = {"model_type": "bert", "vocab_size": 34, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
UNUSUAL = {
    "marian": {"d_model": 8, "max_position_embeddings": 32, **SIDES},
    "nllb-moe": {"d_model": 8, "num_experts": 2, "encoder_sparse_step": 2, "decoder_sparse_step": 2, **SIDES},
    "switch_transformers": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_experts": 2}
    | {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "fsmt": {"d_model": 8, "src_vocab_size": 34, "tgt_vocab_size": 34, "langs": ["de", "en"], **SIDES},
    "prophetnet": {"hidden_size": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    | {f"num_{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")},
    "encoder-decoder": {"encoder": BERT, "decoder": BERT | {"is_decoder": True, "add_cross_attention": True}},
}


def _tiny_decoder_only(kind, folder, settings):
    """Only the gpt2 lacks a chat template. The others also end at </turn>, and the mistral has a sliding window."""
    import tokenizers
    import transformers

    tokens = ["<unk>", "<turn>", "</s>", "</turn>", *" \n:?ABabcdefghijklmnopqrstuvwxyz"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(tokens[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    sizes = {"vocab_size": len(tokens), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": 2, "max_position_embeddings": 256}
    if kind != "gpt2":
        tokenizer.chat_template = CHAT_TEMPLATE
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "eos_token_id": [2, 3]}
    if kind == "mistral":
        sizes["sliding_window"] = 6
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if kind == "gpt2":  # so that outputs end
        model.transformer.ln_f.bias.data = 1.5 * model.transformer.wte.weight.data[2]
    model.save_pretrained(folder)
    return str(folder)


def tiny_hugging_face(kind, folder, **settings):
    """An untrained model whose tokens are characters. As in Flan-T5, the t5's output layer is its own."""
    import tokenizers
    import transformers

    if kind not in ("t5", "bart"):
        return _tiny_decoder_only(kind, folder, settings)
    specials = ["<pad>", "</s>", "<unk>"] if kind == "t5" else ["<s>", "<pad>", "</s>", "<unk>"]
    ids = {token: n for n, token in enumerate([*specials, *" abcdefghijklmnopqrstuvwxyz?"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    backend.normalizer, backend.decoder = tokenizers.normalizers.Lowercase(), tokenizers.decoders.Fuse()
    template = "$A </s>" if kind == "t5" else "<s> $A </s>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=list(ids.items())[: len(specials)]
    )
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"} | (
        {} if kind == "t5" else {"bos_token": "<s>"}
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    sizes = {"vocab_size": len(ids) + 2, "d_model": 8}
    if kind == "t5":
        config = transformers.T5Config(**sizes, d_kv=4, d_ff=8, num_layers=2, num_heads=2, decoder_start_token_id=0)
    else:
        parts = {
            f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
        }
        config = transformers.BartConfig(**sizes, **parts, init_std=0.3, forced_eos_token_id=None)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if kind == "t5":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    else:
        model.final_logits_bias.normal_()[0, 2] = 3  # so that outputs end
    model.save_pretrained(folder)
    return str(folder)


def unusual(kind):
    """The folder of an encoder-decoder of UNUSUAL, with the tiny BART's tokeniser."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(tiny_hugging_face("bart", "bart")).save_pretrained(kind)
    ids = {"vocab_size": 34, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **ids, **UNUSUAL[kind])
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(kind)
    return kind


def tiny_subwords(model, **flags):
    """The tokeniser of a model's folder, as a run with these flags has it."""
    return choose_subwords(model, None, **flags)


def tiny_pretrained(kind, bf16=False, **flags):
    """The generator of `tiny_hugging_face`'s model of that kind, or of the model in that folder."""
    subwords = tiny_subwords(kind if Path(kind).exists() else tiny_hugging_face(kind, kind), **flags)
    model = pretrained_generator(subwords, None, bf16).eval()
    model.set_speed(bf16, graphs=False)
    return model
