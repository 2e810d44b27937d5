"""Every run behind a result table in the docs. `benchmarks.reproduce` runs them in this order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experiment:
    command: str  # a recipe or a script, and its flags. $SEQRL_DATA is the folder of the data sets
    start: str | None = None  # the experiment whose xe.pt it takes as --init, from the same seed
    judge: str | None = None  # the flags of `benchmarks.judge`, if that is to read its outputs
    leads: tuple[str, ...] = ()  # scores whose gain from RL gets a bootstrap interval. The first is its headline
    extra: str | None = None  # the optional dependencies that it or its judge needs


# A recipe runs in two parts, so that its controls share its supervised model. The parts end as the whole would.
_RECIPES = {
    "flickr8k_start": Experiment("benchmarks/recipes/flickr8k.sh --rl-epochs 0"),
    "flickr8k": Experiment(
        "benchmarks/recipes/flickr8k.sh --xe-epochs 0",
        start="flickr8k_start",
        judge="",
        leads=("cider_d", "outside_finds_photo"),
        extra="pretrained",
    ),
    "multi30k_start": Experiment("benchmarks/recipes/multi30k.sh --rl-epochs 0"),
    "multi30k": Experiment("benchmarks/recipes/multi30k.sh --xe-epochs 0", start="multi30k_start", leads=("bleu",)),
    "staqc_start": Experiment("benchmarks/recipes/staqc.sh --rl-epochs 0 --search-epochs 0"),
    "staqc": Experiment(
        "benchmarks/recipes/staqc.sh --xe-epochs 0 --retriever-epochs 0",
        start="staqc_start",
        judge="--every 4",
        leads=("judge_mrr",),
        extra="pretrained",
    ),
    "squad_start": Experiment("benchmarks/recipes/squad.sh --rl-steps 0 --relevance-gamma 0 --eval-limit 64"),
    "squad": Experiment(
        "benchmarks/recipes/squad.sh --xe-epochs 0",
        start="squad_start",
        judge="--every 4",
        leads=("bleu4", "outside_f1"),
        extra="pretrained",
    ),
    "codraw_start": Experiment("benchmarks/recipes/codraw.sh --rl-epochs 0 --no-nearest-drawer"),
    "codraw": Experiment(
        "benchmarks/recipes/codraw.sh --xe-epochs 0 --drawer-epochs 0",
        start="codraw_start",
        leads=("similarity", "similarity_nearest"),
        extra="codraw",
    ),
}


# Comparisons on a short budget. Those with one start differ only in the flags that they name.

_PHOTOS = "--data $SEQRL_DATA/flickr8k --features $SEQRL_DATA/flickr8k/dinov2_small.npz --control-beam-size 0"
_SENTENCES = "--data $SEQRL_DATA/multi30k_de_en --eval-beam-size 1 --control-beam-size 0"
_PASSAGES = "--data $SEQRL_DATA/squad --relevance-gamma 0.5 --copy-penalty 0 --control-beam-size 0"
_XIE = "--baseline none --samples 1 --sign-balancing --length-norm --nll-weight 1 --nll-every 4 --nll-below -0.15625"


def _captioner(model: str) -> Experiment:
    return Experiment(f"scst.py {_PHOTOS} --model {model} --xe-epochs 3 --eval-every 564 --rl-epochs 0")


def _captions(command: str, model: str = "show_tell") -> Experiment:
    return Experiment(f"{command} {_PHOTOS} --rl-steps 150", start=f"captions_{model}_start", leads=("cider_d",))


def _translation(baseline: str) -> Experiment:
    command = f"a2c_seq2seq.py --baseline {baseline} {_SENTENCES} --rl-steps 100 --lr 4e-4"
    return Experiment(command, start="multi30k_start", leads=("bleu",))


def _questions(flags: str) -> Experiment:
    command = f"discriminator_rl.py {flags} {_PASSAGES} --rl-steps 150"
    return Experiment(command, start="questions_start", leads=("reward",))


_COMPARISONS = {
    "captions_show_tell_start": _captioner("show_tell"),
    "captions_greedy": _captions("scst.py --baseline greedy"),
    "captions_loo": _captions("scst.py --baseline loo"),
    "captions_group": _captions("scst.py --baseline group"),
    "captions_ppo": _captions("scst.py --baseline loo --ppo-epochs 2"),
    "captions_beam": _captions("beam_baseline.py"),
    "captions_beam_average": _captions("beam_baseline.py --ema-decay 0.95"),
    "captions_transformer_start": _captioner("transformer"),
    "captions_transformer": _captions("scst.py", "transformer"),
    "captions_transformer_beam": _captions("beam_baseline.py", "transformer"),
    "captions_meshed_start": _captioner("meshed"),
    "captions_meshed": _captions("scst.py", "meshed"),
    "captions_review_net_start": _captioner("review_net"),
    "captions_review_net": _captions("scst.py", "review_net"),
    "captions_fusion_start": _captioner("fusion"),
    "captions_fusion": _captions("scst.py", "fusion"),
    "translation_both": _translation("both"),
    "translation_critic": _translation("critic"),
    "translation_loo": _translation("loo"),
    "translation_none": _translation("none"),
    "questions_start": Experiment(
        f"discriminator_rl.py {_PASSAGES} --fluency-epochs 2 --relevance-epochs 1 --answerability-epochs 3"
        " --xe-epochs 3 --eval-every 1770 --rl-epochs 0"
    ),
    "questions_loo": _questions("--baseline loo"),
    "questions_xie": _questions(_XIE),
}

EXPERIMENTS = _RECIPES | _COMPARISONS
