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
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import beam_baseline
import scst
from benchmarks.stopwatch import now
from common import ranks
from common.captions.data import Batch, CaptionData, load_captions
from common.captions.evaluate import training_cider_d
from common.data.batches import stable_hash
from common.errors import InputError
from common.log import Logger
from common.models.generator import Generator
from common.padding import END, PAD, pad_rows

_WIDTH = 256
_LAYERS = 2
_HEADS = 4
_SAMPLES = 5
_LENGTH = 20
_IMAGES = 10  # in an update
_SUPERVISED_UPDATES = 200
_WARM_UP = 2
_TIMED_UPDATES = 20
_METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "SCST, greedy baseline": (scst, {"baseline": "greedy", "ent_coef": 0}),
    "SCST, the other samples": (scst, {"baseline": "loo", "ent_coef": 0}),
    "Beam baseline": (beam_baseline, {}),
}


def _theirs(ids: Tensor) -> Tensor:
    """Our ids in the peer's form: it uses 0 both for the end token and for padding."""
    return ids.masked_fill(ids == END, PAD).long()


class _Peer:
    def __init__(self, checkout: Path, model: str, data: CaptionData) -> None:
        sys.path[:0] = [str(checkout), str(checkout / "cider")]
        del sys.argv[1:]  # the peer parses them
        self._losses = importlib.import_module("captioning.modules.loss_wrapper")
        self._options = importlib.import_module("captioning.utils.opts").parse_opt()
        size = len(data.vocabulary)
        [features] = data.feature_widths
        vars(self._options).update(
            dict.fromkeys(("rnn_size", "input_encoding_size", "d_model"), _WIDTH),
            caption_model="newfc" if model == "show_tell" else model,
            cached_transformer=True,
            vocab_size=size - 1,
            vocab={str(n): str(n) for n in range(1, size)},
            fc_feat_size=2 * features,
            att_feat_size=features,
            d_ff=4 * _WIDTH,
            num_att_heads=_HEADS,
            N_enc=_LAYERS,
            N_dec=_LAYERS,
            drop_prob_lm=0,
            dropout=0,
            max_length=_LENGTH,
            train_sample_n=_SAMPLES,
            structure_loss_type="new_self_critical",
            structure_loss_weight=1,
        )
        self.build = partial(importlib.import_module("captioning.models").setup, self._options)
        self.model = self.build().to(data.train.device)

        # Its CIDEr-D gets the training split's document frequencies, as if from its cache file.
        rewards: Any = importlib.import_module("captioning.utils.rewards")
        rewards.CiderD_scorer = rewards.CiderD()
        ngrams = sys.modules["pyciderevalcap.ciderD.ciderD_scorer"].precook
        scorer = rewards.CiderD_scorer.cider_scorer
        scorer.df_mode = "cached"
        scorer.ref_len = math.log(len(data.train))
        scorer.document_frequency = defaultdict(float)
        for refs in data.train.refs:
            texts = map(rewards.array_to_str, _theirs(pad_rows(refs)).numpy())
            for ngram in set().union(*map(ngrams, texts)):
                scorer.document_frequency[ngram] += 1

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        [(regions, _)] = batch.inputs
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
        losses = self._losses.LossWrapper(model, self._options)(*inputs, greedy_baseline, mean_baseline, False)
        losses["loss"].backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), self._options.grad_clip_value)
        optimizer.step()


def _race_method(method: str, data: CaptionData, trained: Generator, peer: _Peer, batches: list[Batch]) -> str:
    """Time copies of the two trained models, whose learning rate is too low to change them. Returns table cells."""
    script, changes = _METHODS[method]
    args = script.Args(max_length=_LENGTH, kl_coef=0, **changes)
    model = copy.deepcopy(trained).eval()
    our_optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)
    reward = partial(script.reward_terms, args, training_cider_d(data.train, args.reward_end_token), None)
    logger = Logger()

    rival = peer.build().to(data.train.device)
    rival.load_state_dict(peer.model.state_dict())
    their_optimizer = torch.optim.Adam(rival.parameters(), 1e-6, fused=True)
    written: list[Tensor] = []
    rival.register_forward_hook(lambda _, __, result: written.append(result[0]))

    rows = []
    for batch in batches:
        inputs = peer.inputs(batch)
        start = now()
        script.rl_update(args, logger, model, None, our_optimizer, batch, reward)
        middle = now()
        peer.update(rival, their_optimizer, inputs, method)
        end = now()
        their_lengths = ((written[-1] > 0).sum(1) + 1).clamp(max=_LENGTH)
        our_length = logger.take_means()["charts/episodic_length"]
        rows.append((end - middle, middle - start, their_lengths.float().mean().item(), our_length))

    theirs, ours, their_tokens, our_tokens = map(fmean, zip(*rows[_WARM_UP:], strict=True))
    return f"{their_tokens:.1f}, {our_tokens:.1f} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.1f}"


def _race_model(checkout: Path, args: scst.Args) -> list[str]:
    device = ranks.choose_device(args.cuda, args.torch_deterministic)
    data = load_captions(
        args.data,
        args.features,
        fields=(),
        image_encoders=args.image_encoder,
        skip_missing=False,
        min_count=None,
        max_length=_LENGTH,
        eval_limit=None,
        device=device,
    )
    torch.manual_seed(stable_hash(args.seed))
    model_class, sizes = scst.choose_model(args)
    model = model_class(len(data.vocabulary), data.feature_widths, args.dropout, **sizes).to(device)
    model.set_speed(args.bf16, args.compile)
    peer = _Peer(checkout, args.model, data)
    indexes = torch.randint(len(data.train), (_SUPERVISED_UPDATES, _IMAGES))
    batches = list(map(data.train.batch, indexes.tolist()))

    # Both sides learn from the same batches, so that their captions have real lengths.
    lr = 5e-4 if args.model == "transformer" else 3e-3
    our_optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    their_optimizer = torch.optim.Adam(peer.model.parameters(), lr, fused=True)
    for batch in batches:
        scst.xe_update(args, Logger(), model, our_optimizer, batch, 0)
        peer.update(peer.model, their_optimizer, peer.inputs(batch), "")

    timed = batches[: _WARM_UP + _TIMED_UPDATES]
    return [f"| {args.model} | {method} | {_race_method(method, data, model, peer, timed)} |" for method in _METHODS]


def race(checkout: Path, data: str | None, features: str | None) -> None:
    if not (checkout / "cider/pyciderevalcap").is_dir():
        raise InputError(f"--peer {checkout}: not a checkout of ImageCaptioning.pytorch with its submodule cider")
    args = scst.Args(data=data, features=(features,) if features else (), compile=True, torch_deterministic=False)
    args = replace(args, width=_WIDTH, layers=_LAYERS, heads=_HEADS, max_length=_LENGTH, label_smoothing=0)
    print("| Model | Update | Tokens: peer, ours | Peer, s | Ours, s | Ratio |")
    print("|---" * 6 + "|")
    for model in ("show_tell", "transformer"):
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):  # hide what both sides print
            rows = _race_model(checkout, replace(args, model=model))
        print(*rows, sep="\n")
    print()
