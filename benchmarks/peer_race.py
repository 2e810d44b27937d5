"""Our captioning updates beside those of ruotianluo/ImageCaptioning.pytorch, in turns on the same batches.

Both sides have the same sizes, and first learn from the same batches. Loading, and putting a batch into the peer's
form, are left out of the times. The peer runs without dropout and with its transformer's cache, its fastest setting.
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
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

import beam_baseline
import scst
from benchmarks.stopwatch import now
from common.captions.build import build_captioner, choose_architecture
from common.captions.data import Batch, CaptionData, load_captions
from common.data.splits import Batches
from common.errors import InputError
from common.metrics.cider import CiderD
from common.padding import END, PAD

_WIDTH, _LAYERS, _HEADS, _IMAGES, _SAMPLES, _LENGTH = 256, 2, 4, 10, 5, 20
_METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "SCST, greedy baseline": (scst, {"baseline": "greedy", "ent_coef": 0}),
    "SCST, the other samples": (scst, {"baseline": "loo", "ent_coef": 0}),
    "Beam baseline": (beam_baseline, {}),
}


def _theirs(ids: Tensor) -> Tensor:
    """The peer ends and pads with 0."""
    return ids.masked_fill(ids == END, PAD).long()


class _Peer:
    def __init__(self, checkout: Path, model: str, data: CaptionData) -> None:
        if not (checkout / "cider/pyciderevalcap").is_dir():
            raise InputError(f"--peer {checkout}: not a checkout of ImageCaptioning.pytorch with its submodule cider")
        sys.path[:0] = [str(checkout), str(checkout / "cider")]
        with redirect_stdout(io.StringIO()), patch.object(sys, "argv", [""]):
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
        self.model = self.build()
        vars(rewards)["CiderD_scorer"] = rewards.CiderD()
        grams, scorer = sys.modules["pyciderevalcap.ciderD.ciderD_scorer"].precook, rewards.CiderD_scorer.cider_scorer
        images = (
            {g for ref in refs if ref.any() for g in grams(rewards.array_to_str(ref))}
            for refs in _theirs(data.train.refs.padded()).numpy()
        )
        scorer.document_frequency = defaultdict(float, Counter(gram for image in images for gram in image))
        scorer.df_mode, scorer.ref_len = "cached", math.log(len(data.train))  # as if from its cache file

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        ((regions, _),), labels = batch.features, pad(_theirs(batch.targets), (1, 0))
        references = [refs[refs.any(1)] for refs in _theirs(batch.refs).numpy()]
        summary, mask = torch.cat([regions[:, 0], regions.mean(1)], 1), pad(batch.targets != PAD, (1, 0)).float()
        return summary, regions, labels, mask, None, references, torch.arange(len(regions))

    def update(self, model: Any, optimizer: torch.optim.Optimizer, inputs: tuple[Any, ...], method: str) -> None:
        """The body of its training loop."""
        beam, greedy = "Beam" in method, "greedy" in method
        self._options.train_beam_size, self._options.train_sample_method = (
            (_SAMPLES, "greedy") if beam else (1, "sample")
        )
        optimizer.zero_grad()
        with redirect_stdout(io.StringIO()):
            loss = self._losses.LossWrapper(model, self._options)(*inputs, greedy, bool(method) and not greedy, False)
        loss["loss"].backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), self._options.grad_clip_value)
        optimizer.step()


def _race_model(args: Any, name: str, data: CaptionData) -> None:
    sizes: dict[str, Any] = {"model": name, "width": _WIDTH} | ({"layers": _LAYERS} if name == "transformer" else {})
    settings, peer = scst.Args(**sizes, label_smoothing=0), _Peer(args.peer, name, data)
    trained = build_captioner(data.description | {"architecture": choose_architecture(settings, None)})
    batches, rate = Batches(len(data.train), _IMAGES, 1, 0, "race"), 5e-4 if name == "transformer" else 3e-3
    ours, theirs = (torch.optim.Adam(model.parameters(), rate, fused=True) for model in (trained, peer.model))
    for batch in (data.train.batch(batches[step]) for step in range(args.train_updates)):
        scst._supervised_update(settings, trained, ours, batch, 0)
        peer.update(peer.model, theirs, peer.inputs(batch), "")
    cider_d = CiderD(data.train.refs)
    for method, (script, changes) in _METHODS.items():
        settings, model, rival = (
            script.Args(**sizes, **changes),
            copy.deepcopy(trained).eval(),
            peer.build(),
        )
        rival.load_state_dict(peer.model.state_dict())
        ours, theirs = script._optimizer(settings, model), torch.optim.Adam(rival.parameters(), 1e-6)
        ours.param_groups[0]["lr"], rows, written = 1e-6, [], list[Tensor]()
        rival.register_forward_hook(lambda _, __, result, kept=written: kept.append(result[0]))
        for batch in (data.train.batch(batches[step]) for step in range(args.race_updates + 2)):
            inputs, start = peer.inputs(batch), now()
            log = script._rl_update(settings, model, ours, batch, partial(script._reward, settings, cider_d), None)
            middle = now()
            peer.update(rival, theirs, inputs, method)
            length = ((written[-1] > 0).sum(1) + 1).clamp(max=_LENGTH).float().mean()
            rows.append((now() - middle, middle - start, float(length), float(log["charts/episodic_length"])))
        slow, fast, long, short = map(fmean, zip(*rows[2:], strict=True))
        weights = (sum(p.numel() for p in side.parameters()) / 1e6 for side in (rival, model))
        cells = [
            name,
            method,
            "{:.1f}, {:.1f}".format(*weights),
            f"{long:.1f}, {short:.1f}",
            f"{slow:.3f}",
            f"{fast:.3f}",
        ]
        print(f"| {' | '.join(cells)} | {slow / fast:.1f} |")


def race(args: Any) -> None:
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    with redirect_stdout(io.StringIO()):
        flags = scst.Args(data=args.data, features=(args.features,) if args.features else ())
        data = load_captions(flags, None, torch.device("cpu"))
    print("| Model | Update | Million weights: peer, ours | Tokens: peer, ours | Peer, s | Ours, s | Ratio |")
    print("|---" * 7 + "|")
    with warnings.catch_warnings(action="ignore"):  # the peer's
        for name in ("show_tell", "transformer"):
            _race_model(args, name, data)
    print()
