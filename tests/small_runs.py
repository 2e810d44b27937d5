"""Flags and data for a run of any script that takes a second or so, and tiny Hugging Face models."""

import importlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from common.codraw.scenes import format_scene
from common.codraw.toy import toy_games
from common.data.subwords import choose_subwords
from common.models.pretrained import build_pretrained
from common.pairs.toy import toy_pairs
from common.questions.toy import toy_questions
from common.run import Run

from helpers import write_jsonl

TEXT_SCRIPTS = ["scst", "beam_baseline", "a2c_seq2seq", "discriminator_rl"]
SCRIPTS = [*TEXT_SCRIPTS, "codraw_teller_rl"]
DISCRIMINATORS = {f"{name}_epochs": 1 for name in ("fluency", "relevance", "answerability")} | {
    "discriminator_width": 4
}
_pairs, _questions, _games = cache(toy_pairs), cache(toy_questions), cache(toy_games)


def _captions():
    animals = ["dog", "big cat", "very old fox", "pig"]
    return {
        split: [
            {"id": f"{split}{n}", "refs": [f"A {animals[n % 4]} {verb}." for verb in ("runs", "sits", "eats")[n % 3 :]]}
            for n in range(16)
        ]
        for split in ("train", "valid", "test")
    }


def as_codraw(game):
    """A toy game as CoDraw's file has it."""
    dialog = [
        {"msg_t": turn["message"], "abs_b": format_scene(turn["before"]), "abs_d": format_scene(turn["after"])}
        for turn in game["rounds"]
    ]
    return {"abs_t": format_scene(game["target"]), "dialog": dialog}


def small_run(name, folder="."):
    """The script, and its `Args` fields. There are 16 training examples, and each has the extra field `own`."""
    folder = Path(folder, name.partition("_")[0])
    folder.mkdir(exist_ok=True)
    flags = {"data": str(folder), "run_dir": "run", "cuda": False, "width": 8, "batch_size": 4, "max_length": 8}
    flags |= {"xe_epochs": 1, "rl_epochs": 1, "xe_lr": 0.03, "min_count": 1}
    if name == "codraw_teller_rl":
        toy = _games()
        games = {game["id"]: as_codraw(game) for game in toy["train"][:32] + toy["valid"][:6] + toy["test"][-6:]}
        (folder / "games.json").write_text(json.dumps({"data": games}))
        sizes = {"embed_width": 8, "tag_width": 2, "drawer_width": 4, "drawer_batch_size": 20, "drawer_epochs": 1}
        return importlib.import_module(name), flags | sizes
    splits = {"a2c_seq2seq": _pairs, "discriminator_rl": _questions}.get(name, _captions)()
    for split, examples in splits.items():
        rows = [example | {"own": [split, n]} for n, example in enumerate(examples[: 16 if split == "train" else 6])]
        write_jsonl(folder / f"{split}.jsonl", rows)
    if name == "a2c_seq2seq":
        flags |= {"embed_width": 8, "critic_width": 4}
    elif name == "discriminator_rl":
        flags |= {"embed_width": 8, "window": 10} | DISCRIMINATORS
    else:
        ids = [example["id"] for examples in splits.values() for example in examples]
        np.savez(folder / "features.npz", ids=ids, features=[np.eye(4)[[n % 4, n % 3]] for n in range(len(ids))])
        flags["features"] = (str(folder / "features.npz"),)
    return importlib.import_module(name), flags


def opened(script, flags):
    """The script's filled-in `Args` and its task, as `main` has them when the run opens."""
    found = []

    def stop(run, task, metric):
        found.extend([run.args, task])
        raise StopIteration

    with patch.object(Run, "open", stop), suppress(StopIteration):
        script.main(script.Args(**flags))
    return found


def small_task(name, **changes):
    """The script, and what `opened` gives for `small_run`'s flags."""
    script, flags = small_run(name)
    return script, *opened(script, flags | changes)


def without(flags, *names):
    return {name: value for name, value in flags.items() if name not in names}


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


def tiny_subwords(model, **flags):
    """The tokeniser of a model's folder, as a run with these flags has it."""
    args = SimpleNamespace(**{"model": model, "prompt": "{src}", "lora_rank": 0, "template_options": ()} | flags)
    return choose_subwords(SimpleNamespace(args=args, earlier={}, init=None), "src")


def tiny_pretrained(kind, bf16=False, **flags):
    """The generator of `tiny_hugging_face`'s model of that kind, or of the model in that folder."""
    subwords = tiny_subwords(kind if Path(kind).exists() else tiny_hugging_face(kind, kind), **flags)
    model = build_pretrained(None, subwords, None, SimpleNamespace(bf16=bf16, max_length=8)).eval()
    model.set_speed(bf16, graphs=False)
    return model
