"""Tiny random Hugging Face language models whose tokens are characters. models/tiny_vision.py has those that see."""

import torch

CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<turn>system:be kind</turn>{% endif %}"
    "{% for message in messages %}<turn>{{ message.role }}:{{ message.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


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
