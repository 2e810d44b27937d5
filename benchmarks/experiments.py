"""Every run behind a result table in the docs. `benchmarks.reproduce` runs them in this order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experiment:
    command: str  # a recipe or a script, and its flags. $SEQRL_DATA is the folder of the data sets
    start: str | None = None  # the experiment whose xe.pt it takes as --init, from the same seed
    judge: str | None = None  # the flags of `benchmarks.judge`, if that is to read its outputs
    leads: tuple[str, ...] = ()  # scores whose gain from RL gets a bootstrap interval


# A recipe runs in two parts, so that its controls share its supervised model. The parts end as the whole would.
EXPERIMENTS = {
    "flickr8k_start": Experiment("benchmarks/recipes/flickr8k.sh --rl-epochs 0"),
    "flickr8k": Experiment(
        "benchmarks/recipes/flickr8k.sh --xe-epochs 0",
        start="flickr8k_start",
        judge="",
        leads=("cider_d", "outside_finds_photo"),
    ),
    "multi30k_start": Experiment("benchmarks/recipes/multi30k.sh --rl-epochs 0"),
    "multi30k": Experiment("benchmarks/recipes/multi30k.sh --xe-epochs 0", start="multi30k_start", leads=("bleu",)),
    "staqc_start": Experiment("benchmarks/recipes/staqc.sh --rl-epochs 0 --search-epochs 0"),
    "staqc": Experiment(
        "benchmarks/recipes/staqc.sh --xe-epochs 0 --retriever-epochs 0",
        start="staqc_start",
        judge="--every 4",
        leads=("judge_mrr",),
    ),
    "squad_start": Experiment("benchmarks/recipes/squad.sh --rl-steps 0 --relevance-gamma 0 --eval-limit 64"),
    "squad": Experiment(
        "benchmarks/recipes/squad.sh --xe-epochs 0",
        start="squad_start",
        judge="--every 2",
        leads=("bleu4", "outside_f1"),
    ),
    "codraw_start": Experiment("benchmarks/recipes/codraw.sh --rl-epochs 0 --no-nearest-drawer"),
    "codraw": Experiment(
        "benchmarks/recipes/codraw.sh --xe-epochs 0 --drawer-epochs 0",
        start="codraw_start",
        leads=("similarity", "similarity_nearest"),
    ),
}
