"""Loading, LoRA and the export, on the library's own model. What transformers and peft load is the truth."""

import json
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from common.checkpoint import Checkpoint
from common.errors import InputError
from common.models.export import export
from common.models.hugging_face import Weights, load_network

from tiny_models import tiny_hugging_face, tiny_subwords

IDS = torch.tensor([[5, 9, 12, 20, 7, 30]])


def adapted(model, rank=2, bf16=False):
    """The network, with adapters that are not 0, and its subwords."""
    subwords = tiny_subwords(model, lora_rank=rank)
    network = load_network(subwords, None, bf16)
    for name, weight in network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return network, subwords


def peft_adapter(base, **options):
    """The folder of an adapter that peft has made by itself."""
    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj"], **options)
    network = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for weight in network.parameters():
        weight.data += 0.3 * weight.requires_grad * torch.randn_like(weight)
    network.save_pretrained("theirs")
    return "theirs"


def assert_computes(network, logits):
    torch.testing.assert_close(network(IDS).logits, logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "lora_dropout": 0.1}])
def test_an_adapter_that_was_trained_on_adapters_stands_for_them_all(options):
    model = peft_adapter(tiny_hugging_face("llama", "llama"), **options)
    for folder in (Path("first"), Path("second")):
        network, subwords = adapted(model)
        logits = network(IDS).logits
        export(network, subwords, folder, 8)
        shutil.rmtree(model)
        model = str(folder / "adapter")

        base = transformers.AutoModelForCausalLM.from_pretrained("llama")
        assert_computes(peft.PeftModel.from_pretrained(base, model), logits)
        assert_computes(peft.AutoPeftModelForCausalLM.from_pretrained(model), logits)
        assert_computes(transformers.AutoModelForCausalLM.from_pretrained(folder), logits)
        assert_computes(load_network(tiny_subwords(model)), logits)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_on_another_kind_of_adapter_only_the_merged_model_is_exported(options, capsys):
    network, subwords = adapted(peft_adapter(tiny_hugging_face("llama", "llama"), **options))
    logits = network(IDS).logits
    export(network, subwords, Path("export"), 8, merged=False)
    assert "only the merged model is exported" in capsys.readouterr().out
    assert not Path("export/adapter").exists()
    assert_computes(transformers.AutoModelForCausalLM.from_pretrained("export"), logits)


def test_an_adapter_that_names_an_adapter_as_its_base_loads_and_a_circle_is_refused():
    network, subwords = adapted(tiny_hugging_face("llama", "llama"))
    export(network, subwords, Path("export"), 8)
    config_file = Path(peft_adapter("export"), "adapter_config.json")
    base = transformers.AutoModelForCausalLM.from_pretrained("export")
    logits = peft.PeftModel.from_pretrained(base, "theirs")(IDS).logits

    config = json.loads(config_file.read_text())
    config_file.write_text(json.dumps(config | {"base_model_name_or_path": "export/adapter"}))
    assert_computes(load_network(tiny_subwords("theirs")), logits)
    config_file.write_text(json.dumps(config | {"base_model_name_or_path": "theirs"}))
    with pytest.raises(InputError, match=r"--model theirs: .* its base model"):
        tiny_subwords("theirs")


def test_a_checkpoint_takes_its_base_model_from_any_folder_and_no_other_model():
    network, _ = adapted(tiny_hugging_face("llama", "llama"))
    saved = Checkpoint(Path(), {}, {"generator": Weights(network).state_dict()}, {})
    Path("llama").rename("moved")
    assert_computes(load_network(tiny_subwords("moved", lora_rank=2), saved), network(IDS).logits)
    with pytest.raises(InputError, match="other: its weights are not those"):
        load_network(tiny_subwords(tiny_hugging_face("llama", "other"), lora_rank=2), saved)


def test_the_merged_model_can_be_left_out():
    network, subwords = adapted(tiny_hugging_face("llama", "llama"))
    logits = network(IDS).logits
    export(network, subwords, Path("export"), 8, merged=False)
    assert [path.name for path in Path("export").iterdir()] == ["adapter"]
    assert_computes(peft.AutoPeftModelForCausalLM.from_pretrained("export/adapter"), logits)
    assert transformers.AutoTokenizer.from_pretrained("export/adapter").chat_template
    assert transformers.GenerationConfig.from_pretrained("export/adapter").max_new_tokens == 8


def test_a_small_update_of_a_bfloat16_model_survives_the_export():
    network, subwords = adapted(tiny_hugging_face("llama", "llama"), bf16=True)
    for weight in network.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
    layer = network.get_submodule("model.layers.0.mlp.up_proj")
    layer.lora_B["default"].weight.data *= 1e-3
    before = layer.base_layer.weight.float()
    update = layer.lora_B["default"].weight @ layer.lora_A["default"].weight

    export(network, subwords, Path("export"), 8)
    stored = load_file("export/model.safetensors")
    assert {weight.dtype for weight in stored.values()} == {torch.float32}
    assert json.loads(Path("export/config.json").read_text())["dtype"] == "float32"
    torch.testing.assert_close(stored["model.layers.0.mlp.up_proj.weight"] - before, update, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("rank", "bf16"), [(0, False), (2, False), (2, True)])
def test_the_export_holds_no_second_copy_of_the_weights(rank, bf16, monkeypatch):
    network, subwords = adapted(tiny_hugging_face("llama", "llama"), rank, bf16)
    storages = [weakref.ref(weight.untyped_storage()) for weight in network.parameters() if not weight.requires_grad]
    storages = storages or [weakref.ref(weight.untyped_storage()) for weight in network.parameters()]
    copies = []

    def save(saved, folder):
        written = {weight.untyped_storage().data_ptr() for weight in saved.parameters()}
        alive = {storage().data_ptr() for storage in storages if storage() is not None}
        copies.append(alive - written)

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", save)
    export(network, subwords, Path("export"), 8)
    assert copies == [set()]


@pytest.mark.parametrize(
    "blocked", ["model.safetensors", "tokenizer.json", "config.json", "adapter/adapter_model.safetensors"]
)
def test_a_failed_write_is_one_line(blocked):
    network, subwords = adapted(tiny_hugging_face("llama", "llama"))
    Path("export", blocked, "in the way").mkdir(parents=True)
    with pytest.raises(InputError, match=r"^export: cannot write the model \(.*directory.*\)$"):
        export(network, subwords, Path("export"), 8)


def test_a_file_in_place_of_the_folder_is_refused():
    network, subwords = adapted(tiny_hugging_face("llama", "llama"), rank=0)
    Path("export").write_text("mine")
    with pytest.raises(InputError, match="export: cannot write the model"):
        export(network, subwords, Path("export"), 8)
    assert Path("export").read_text() == "mine"


def test_in_a_mixture_of_experts_lora_adapts_attention_and_not_the_experts():
    sizes = {"head_dim": 4, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    network, subwords = adapted(tiny_hugging_face("qwen3_moe", "moe", **sizes))
    trained = {name.split(".")[4] for name, weight in network.named_parameters() if weight.requires_grad}
    assert trained == {"q_proj", "k_proj", "v_proj", "o_proj"}
    logits = network(IDS).logits
    export(network, subwords, Path("export"), 8)
    assert_computes(transformers.AutoModelForCausalLM.from_pretrained("export"), logits)
    assert_computes(peft.AutoPeftModelForCausalLM.from_pretrained("export/adapter"), logits)
