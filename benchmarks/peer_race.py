"""Our captioning updates beside those of ruotianluo/ImageCaptioning.pytorch, in turns on the same batches.

Both sides have the same sizes, and first learn from the same batches. Loading, and putting a batch into the peer's
form, are left out of the times. The peer runs without dropout and with its transformer's cache, its fastest setting.
On a GPU both sides use TF32, neither is held to deterministic kernels, and ours decodes in CUDA graphs.
"""

import copy
import importlib
import io
import math
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

import beam_baseline
import scst
from benchmarks.stopwatch import now
from common import process
from common.captions.build import build_captioner, choose_architecture
from common.captions.data import Batch, CaptionData, load_captions
from common.data.splits import Batches
from common.errors import InputError
from common.metrics.cider import CiderD
from common.padding import END, PAD

_WIDTH = 256
_LAYERS = 2
_HEADS = 4
_SAMPLES = 5
_LENGTH = 20
_WARM_UP = 2
_METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "SCST, greedy baseline": (scst, {"baseline": "greedy", "ent_coef": 0}),
    "SCST, the other samples": (scst, {"baseline": "loo", "ent_coef": 0}),
    "Beam baseline": (beam_baseline, {}),
}


class _RaceFlags(Protocol):
    peer: Path | None
    data: str | None
    features: str | None
    train_updates: int
    race_updates: int
    race_images: int


def _theirs(ids: Tensor) -> Tensor:
    """The peer ends and pads with 0."""
    return ids.masked_fill(ids == END, PAD).long()


class _Peer:
    def __init__(self, checkout: Path, model: str, data: CaptionData) -> None:
        if not (checkout / "cider/pyciderevalcap").is_dir():
            raise InputError(f"--peer {checkout}: not a checkout of ImageCaptioning.pytorch with its submodule cider")
        sys.path[:0] = [str(checkout), str(checkout / "cider")]
        del sys.argv[1:]  # the peer parses them
        with redirect_stdout(io.StringIO()):
            parts = ("utils.opts", "models", "utils.rewards", "modules.loss_wrapper")
            opts, models, rewards, self._losses = (importlib.import_module(f"captioning.{part}") for part in parts)
            self._options = opts.parse_opt()
        size, (features,) = len(data.vocabulary), data.description["feature_widths"]
        vars(self._options).update(
            caption_model="newfc" if model == "show_tell" else model, cached_transformer=True, vocab_size=size - 1,
            vocab={str(n): str(n) for n in range(1, size)}, fc_feat_size=2 * features, att_feat_size=features,
            rnn_size=_WIDTH, input_encoding_size=_WIDTH, d_model=_WIDTH, d_ff=4 * _WIDTH, num_att_heads=_HEADS,
            N_enc=_LAYERS, N_dec=_LAYERS, drop_prob_lm=0, dropout=0, max_length=_LENGTH, train_sample_n=_SAMPLES,
            structure_loss_type="new_self_critical", structure_loss_weight=1,
        )  # fmt: skip
        self.build = partial(models.setup, self._options)
        self.model = self.build().to(data.train.device)
        vars(rewards)["CiderD_scorer"] = rewards.CiderD()
        grams, scorer = sys.modules["pyciderevalcap.ciderD.ciderD_scorer"].precook, rewards.CiderD_scorer.cider_scorer
        images = (
            {g for ref in refs if ref.any() for g in grams(rewards.array_to_str(ref))}
            for refs in _theirs(data.train.refs.padded()).numpy()
        )
        scorer.document_frequency = defaultdict(float, Counter(gram for image in images for gram in image))
        scorer.df_mode, scorer.ref_len = "cached", math.log(len(data.train))  # as if from its cache file

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        [(regions, _)] = batch.features
        summary = torch.cat([regions[:, 0], regions.mean(1)], 1)
        labels = pad(_theirs(batch.targets), (1, 0))
        mask = pad(batch.targets != PAD, (1, 0)).float()
        references = [refs[refs.any(1)] for refs in _theirs(batch.refs).cpu().numpy()]
        return summary, regions, labels, mask, None, references, torch.arange(len(regions))

    def update(self, model: Any, optimizer: torch.optim.Optimizer, inputs: tuple[Any, ...], method: str) -> None:
        """The body of its training loop. Without a method, the update is supervised."""
        with_beam = "Beam" in method
        self._options.train_beam_size = _SAMPLES if with_beam else 1
        self._options.train_sample_method = "greedy" if with_beam else "sample"
        greedy_baseline = "greedy" in method
        mean_baseline = bool(method) and not greedy_baseline

        optimizer.zero_grad()
        with redirect_stdout(io.StringIO()):
            losses = self._losses.LossWrapper(model, self._options)(*inputs, greedy_baseline, mean_baseline, False)
        losses["loss"].backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), self._options.grad_clip_value)
        optimizer.step()


def _million_weights(model: torch.nn.Module) -> float:
    return sum(weight.numel() for weight in model.parameters()) / 1e6


def _race_method(
    script: Any, settings: Any, method: str, model: Any, peer: _Peer, batches: list[Batch], cider_d: CiderD
) -> list[str]:
    """Time copies of the two trained models, whose learning rate is too low to change them. Returns table cells."""
    model = copy.deepcopy(model).eval()
    model.set_speed(bf16=False, graphs=True)
    our_optimizer = script._optimizer(settings, model)
    our_optimizer.param_groups[0]["lr"] = 1e-6
    reward = partial(script._reward, settings, cider_d, None)

    rival = peer.build().to(batches[0].refs.device)
    rival.load_state_dict(peer.model.state_dict())
    their_optimizer = torch.optim.Adam(rival.parameters(), 1e-6)
    written: list[Tensor] = []
    rival.register_forward_hook(lambda _, __, result: written.append(result[0]))

    rows = []
    for batch in batches:
        inputs = peer.inputs(batch)
        start = now()
        log = script._rl_update(settings, model, our_optimizer, batch, reward, None)
        middle = now()
        peer.update(rival, their_optimizer, inputs, method)
        end = now()
        their_length = ((written[-1] > 0).sum(1) + 1).clamp(max=_LENGTH).float().mean()
        rows.append((end - middle, middle - start, float(their_length), float(log["charts/episodic_length"])))

    theirs, ours, their_tokens, our_tokens = map(fmean, zip(*rows[_WARM_UP:], strict=True))
    return [
        f"{_million_weights(rival):.1f}, {_million_weights(model):.1f}",
        f"{their_tokens:.1f}, {our_tokens:.1f}",
        f"{theirs:.3f}",
        f"{ours:.3f}",
        f"{theirs / ours:.1f}",
    ]


def _race_model(args: _RaceFlags, name: str, data: CaptionData) -> None:
    assert args.peer
    device = data.train.device
    sizes: dict[str, Any] = {"model": name, "width": _WIDTH, "max_length": _LENGTH}
    if name == "transformer":
        sizes["layers"] = _LAYERS
    settings = scst.Args(**sizes, label_smoothing=0)
    peer = _Peer(args.peer, name, data)
    model = build_captioner(data.description | {"architecture": choose_architecture(settings, None)}).to(device)

    # Both sides learn from the same batches, so that their captions have real lengths.
    batches = Batches(len(data.train), args.race_images, 1, 0, "race")
    lr = 5e-4 if name == "transformer" else 3e-3
    our_optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    their_optimizer = torch.optim.Adam(peer.model.parameters(), lr, fused=True)
    for step in range(args.train_updates):
        batch = data.train.batch(batches[step])
        scst._supervised_update(settings, model, our_optimizer, batch, 0)
        peer.update(peer.model, their_optimizer, peer.inputs(batch), "")

    timed = [data.train.batch(batches[step]) for step in range(_WARM_UP + args.race_updates)]
    cider_d = CiderD(data.train.refs, device)
    for method, (script, changes) in _METHODS.items():
        cells = _race_method(script, script.Args(**sizes, **changes), method, model, peer, timed, cider_d)
        print(f"| {' | '.join([name, method, *cells])} |")


def race(args: _RaceFlags) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        process.configure(device, deterministic=False)
    torch.manual_seed(0)
    with redirect_stdout(io.StringIO()):
        flags = scst.Args(data=args.data, features=(args.features,) if args.features else (), max_length=_LENGTH)
        data = load_captions(flags, None, device)
    print("| Model | Update | Million weights: peer, ours | Tokens: peer, ours | Peer, s | Ours, s | Ratio |")
    print("|---" * 7 + "|")
    with warnings.catch_warnings(action="ignore"):  # the peer's
        for name in ("show_tell", "transformer"):
            _race_model(args, name, data)
    print()
