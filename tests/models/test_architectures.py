"""Each family of pretrained encoder-decoders, tiny and untrained, against what transformers itself does with it."""

import json
import string
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES as MBART_CODES

from common.checkpoint import Checkpoint
from common.data.choose_subwords import choose_subwords, model_flags
from common.data.subwords import Subwords
from common.decoding import beam_search
from common.errors import InputError
from common.hub import load_model
from common.models.pretrained import Pretrained
from common.models.shifted_ids import ShiftedIds
from common.padding import END, FIRST_WORD, pad_groups, pad_rows
from common.scoring import teacher_force

from tiny_models import tiny_hugging_face

LANGUAGES = {
    "m2m_100": ("de", "fr"),
    "nllb": ("deu_Latn", "fra_Latn"),
    "mbart": ("de_DE", "fr_XX"),
    "mbart50": ("de_DE", "fr_XX"),
}
FAMILIES = ["t5", "mt5", "bart", "marian", "t5gemma", *LANGUAGES]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
PIECES = ["▁", *string.ascii_lowercase]
TEXTS = ["a </s> b", "longer text"]
TARGETS = ["yes", "no way"]


def numbered(tokens):
    return {token: n for n, token in enumerate(tokens)}


def make_tokenizer(family):
    if family == "m2m_100":
        sentencepiece = pytest.importorskip("sentencepiece")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PIECES[1:]), model_prefix="pieces", model_type="char", vocab_size=30, minloglevel=2
        )
        Path("vocab.json").write_text(json.dumps(numbered(SPECIALS + PIECES)))
        return transformers.M2M100Tokenizer("vocab.json", "pieces.model")
    if family == "nllb":
        codes = ["eng_Latn", *LANGUAGES["nllb"]]
        return transformers.NllbTokenizer(numbered(SPECIALS + PIECES + codes), extra_special_tokens=codes)
    if family in ("mbart", "mbart50"):
        kind = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        return kind(vocab=[(token, -1.0) for token in SPECIALS + PIECES + MBART_CODES])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_hugging_face("bart", "characters"))
    if family == "t5gemma":  # it opens a text, and does not close it
        import tokenizers

        opening = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.backend_tokenizer.post_processor = opening
    return tokenizer


def make_config(family, vocab_size):
    ids = {"vocab_size": vocab_size, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    if family == "t5gemma":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 4, "sliding_window": 3}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        half = ids | sizes | heads | {"final_logit_softcapping": 2.0, "initializer_range": 0.5}
        return transformers.T5GemmaConfig(encoder=dict(half), decoder=dict(half), vocab_size=vocab_size)
    if family.endswith("t5"):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
        return transformers.AutoConfig.for_model(family, **ids, **sizes, decoder_start_token_id=1)
    sizes = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    if not family.startswith("mbart"):  # whose configuration has none
        ids["decoder_start_token_id"] = 2
    if family == "marian":
        ids["decoder_vocab_size"] = vocab_size
    kind = {"nllb": "m2m_100", "mbart50": "mbart"}.get(family, family)
    return transformers.AutoConfig.for_model(kind, **ids, **sizes, d_model=8, init_std=0.5, max_position_embeddings=32)


def save_model(family):
    """With a generation config that our decoders know nothing of."""
    tokenizer = make_tokenizer(family)
    tokenizer.save_pretrained(family)
    vocab_size = max(len(tokenizer), *getattr(tokenizer, "lang_code_to_id", {"": 0}).values()) + 2
    network = transformers.AutoModelForSeq2SeqLM.from_config(make_config(family, vocab_size))
    network.generation_config.update(num_beams=5, min_length=7, no_repeat_ngram_size=2, forced_eos_token_id=2)
    network.save_pretrained(family)
    return family


def open_subwords(folder, languages=()):
    return choose_subwords(folder, None, languages=languages)


def input_ids(subwords, texts, limit):
    return ShiftedIds(subwords).input_ids([{"src": text} for text in texts], limit, 0, "inputs")


def own_log_prob(network, subwords, text, target):
    """Of the target and its end, with the decoder's inputs made as in the model's own training."""
    encoded = subwords.tokenizer(text, text_target=target, split_special_tokens=True)
    labels = torch.tensor([*encoded.labels, 2] if 2 not in encoded.labels else encoded.labels)
    logits = network(input_ids=torch.tensor([encoded.input_ids]), labels=labels[None]).logits[0]
    losses = cross_entropy(logits, labels, reduction="none")
    return -losses[labels != (subwords.target_tag or -1)].sum().item()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_scores_decodes_and_exports_as_transformers_does(family):
    subwords = open_subwords(save_model(family), LANGUAGES.get(family, ()))
    model = Pretrained(subwords, None).eval()
    inputs = pad_rows(input_ids(subwords, TEXTS, 20))
    targets = pad_groups(model.ids.target_ids([[text] for text in TARGETS], 20, "targets"))
    assert model.ids.decode(targets[:, 0]) == TARGETS
    assert ((targets == END).sum(2) == 1).all()

    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(family)
    expected = [own_log_prob(original, subwords, *pair) for pair in zip(TEXTS, TARGETS, strict=True)]

    # The export, given nothing but the input, writes what our decoders do.
    searches = [(1, 6, False), (3, 6, False)]  # beam size, length limit, and whether repeats are masked
    if family == "t5":
        searches.append((1, 6, True))
    written = []
    for search in searches:
        model.export(Path("export"), *search)
        exported = transformers.AutoModelForSeq2SeqLM.from_pretrained("export")
        tokenizer = transformers.AutoTokenizer.from_pretrained("export")
        ids = exported.generate(**tokenizer(TEXTS, padding=True, split_special_tokens=True, return_tensors="pt"))
        opening = 2 if family in ("m2m_100", "nllb", "mbart50") else 1
        assert subwords.target_tag is None or (ids[:, opening - 1] == subwords.target_tag).all()
        written.append(model.ids.decode(ids[:, opening:] + FIRST_WORD))

    # So does the model of a checkpoint.
    saved = Checkpoint(Path(), {}, {"generator": model.state_dict()}, {})
    restored = Pretrained(Subwords(subwords.description), saved).eval()
    saved.restore(generator=restored)
    for generator in (model, restored):
        memory = generator.encode(inputs)
        log_probs = teacher_force(generator, memory, targets, forbid=False).log_prob()
        assert log_probs.sum((1, 2)).tolist() == pytest.approx(expected, rel=1e-5)
        assert [model.ids.decode(beam_search(generator, memory, *search)[:, 0]) for search in searches] == written


def test_marians_position_tables_are_constant_and_exported(capsys):
    model = Pretrained(open_subwords(save_model("marian")), None)
    frozen = [name for name, weight in model.network.named_parameters() if not weight.requires_grad]
    assert frozen == [f"model.{side}.embed_positions.weight" for side in ("encoder", "decoder")]

    table = model.network.get_parameter(frozen[0])
    table.add_(1)  # as in a checkpoint of a release that trained it
    model.export(Path("export"), 1, 6, mask_repeats=True)
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained("export")
    assert torch.equal(exported.get_parameter(frozen[0]), table)
    assert "cannot express --mask-repeats" in capsys.readouterr().out
    assert not exported.generation_config.no_repeat_ngram_size


@pytest.mark.parametrize("family", LANGUAGES)
def test_languages_must_be_named_and_tag_the_inputs(family):
    source, target = LANGUAGES[family]
    save_model(family)
    with pytest.raises(InputError, match=f"--model {family} needs --languages"):
        open_subwords(family)
    with pytest.raises(InputError, match=f"of these: .*{source}"):
        open_subwords(family, ("DEUTSCH", target))

    subwords = open_subwords(family, (source, target))
    whole, cut = (input_ids(subwords, ["abcdef"], limit)[0] for limit in (20, 2))
    for ids in (whole, cut):
        tokens = subwords.tokenizer.convert_ids_to_tokens([i - FIRST_WORD for i in ids])
        assert {"</s>", source} <= {token.strip("_") for token in tokens}
    assert len(cut) == 4 < len(whole)

    saved = Checkpoint(Path(), {"pretrained": subwords.description}, {}, {})
    assert choose_subwords(None, saved).target_tag == subwords.target_tag
    assert model_flags(saved)["languages"] == (source, target)


def test_languages_are_ignored_where_they_do_nothing():
    assert open_subwords(tiny_hugging_face("t5", "t5"), ("de", "fr")).target_tag is None
    assert open_subwords(None, ("de", "fr")) is None


def test_characters_that_cannot_be_written_are_named(capsys):
    subwords = open_subwords(tiny_hugging_face("t5", "t5"))  # it knows a to z, and lowers capitals
    subwords.target_ids([["kite red", "why?"]], 20, "references")
    assert "Warning" not in capsys.readouterr().out
    subwords.target_ids([["kite { red }", "plain"], ["a\tQ\u200b"]], 20, "references")
    assert capsys.readouterr().out.endswith("of the references: 'Q { } \\u200b'\n")


def test_no_kernels_are_asked_for(monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, wanted, *more: asked.append(wanted))
    load_model("AutoModelForSeq2SeqLM", tiny_hugging_face("t5", "t5"), "--model")
    assert asked and not any(asked)
