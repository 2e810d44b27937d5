"""The experiments behind the docs' tables: which runs they take, and which rows and columns they show.

`benchmarks.reproduce` trains them, and `benchmarks.publish` writes the tables.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Arm:
    """A command that is run for each seed, in the folder runs/reproduce/NAME."""

    name: str
    command: str  # a script or a recipe, and its flags. $root is the checkout, and $data is SEQRL_DATA
    start: "Arm | None" = None  # the arm whose xe.pt is the --init of this one
    rates: tuple[str, ...] = ()  # each learning rate gets a run, and the run that validates best is shown
    rate_flag: str = "--lr"
    judges: tuple[str, ...] = ()  # modules of `benchmarks`, which score the run that is shown. $bf16 is that flag


Row = tuple[Arm, str]  # an arm, and a stage of its results.json or judged.json


@dataclass(frozen=True)
class Experiment:
    title: str
    columns: dict[str, tuple[str, int]]  # each score's heading and decimal places. The first is the main score
    gains: tuple[str, ...]  # the scores in which each method is compared with the best control
    controls: dict[str, Row]  # the first is the supervised start
    methods: dict[str, Arm]  # in a headline, the last is the recipe as it stands
    own_controls: dict[str, str] = field(default_factory=dict)  # if the starts differ: stages of each method's own run
    references: dict[str, Row] = field(default_factory=dict)  # rows that only give a sense of scale
    reader_against: str = ""  # the control with which a blind reader compares each method
    curve: str = ""  # the value in metrics.jsonl to plot for each method
    is_headline: bool = False  # a headline has three seeds and a row in the README. A side comparison has one seed

    @property
    def rows(self) -> dict[str, Row]:
        return self.controls | {label: (arm, "after_rl") for label, arm in self.methods.items()} | self.references


def _recipe(name: str, flags: str = "") -> str:
    return f"$root/benchmarks/recipes/{name}.sh {flags}"


_REWARD = "charts/episodic_return"
_TEXT_STATS = {"length": ("Words", 1), "vocabulary": ("Different words", 0), "repetition": ("Repetition", 3)}


# Captions

_captioner = Arm("flickr8k/rl", _recipe("flickr8k"), judges=("judge",))

_FLICKR8K = Experiment(
    "Flickr8k captions",
    columns={"cider_d": ("CIDEr-D", 1), "outside_finds_photo": ("Finds its photo", 3)} | _TEXT_STATS,
    gains=("cider_d", "outside_finds_photo"),
    controls={"Supervised": (_captioner, "before_rl"), "Beam search": (_captioner, "control")},
    methods={"RL": _captioner},
    references={"People": (_captioner, "people")},
    reader_against="Beam search",
    curve=_REWARD,
    is_headline=True,
)

_SMALL_CAPTIONS = "--data $data/flickr8k --width 96 --min-count 10 --max-length 16"
_SIGLIP = "$data/flickr8k/siglip_base.npz"
_DINO = "$data/flickr8k/dinov2_small.npz"

_baselines_flags = f"{_SMALL_CAPTIONS} --features {_SIGLIP} --center-features"
_baselines_start = Arm("baselines/start", f"$root/scst.py {_baselines_flags} --rl-steps 0")


def _baseline(name: str, script: str, *rates: str) -> Arm:
    """RL at a constant rate, until six epochs in a row have not raised the validation score."""
    flags = "--control-beam-size 0 --rl-epochs 40 --no-anneal-lr --eval-every 376 --patience 3"
    return Arm(f"baselines/{name}", f"$root/{script} {_baselines_flags} {flags}", _baselines_start, rates)


_BASELINES = Experiment(
    "Baselines on Flickr8k",
    columns={"cider_d": ("CIDEr-D", 1), "vocabulary": ("Different words", 0)},
    gains=("cider_d",),
    controls={"Supervised": (_baselines_start, "before_rl"), "Beam search": (_baselines_start, "control")},
    methods={
        "None (REINFORCE)": _baseline("none", "scst.py --baseline none", "3e-4", "1e-3"),
        "Greedy (SCST)": _baseline("greedy", "scst.py --baseline greedy", "3e-4", "1e-3"),
        "Leave-one-out (RLOO)": _baseline("loo", "scst.py --baseline loo", "3e-4", "1e-3"),
        "Group (GRPO)": _baseline("group", "scst.py --baseline group", "3e-4", "1e-3"),
        "Leave-one-out, PPO": _baseline("ppo", "scst.py --baseline loo --ppo-epochs 2", "3e-4", "1e-3"),
        "The beam's mean": _baseline("beam", "beam_baseline.py", "1e-4", "3e-4"),
    },
)


def _small_captioner(name: str, model: str, features: str, *rates: str) -> Arm:
    command = f"$root/scst.py {_SMALL_CAPTIONS} --model {model} --features {features} --eval-every 1000"
    start = Arm(f"captioners/{name}_start", f"{command} --xe-epochs 4 --rl-steps 0 --control-beam-size 0")
    return Arm(f"captioners/{name}", f"{command} --rl-epochs 2", start, rates)


_BOTH = f"{_SIGLIP} {_DINO}"
_captioners = {
    "show_tell": _small_captioner("show_tell", "show_tell --center-features", _BOTH, "7e-4", "2e-3"),
    "transformer": _small_captioner("transformer", "transformer", _BOTH, "2e-4", "6e-4"),
    "meshed": _small_captioner("meshed", "meshed", _BOTH, "2e-4", "6e-4"),
    "review_net": _small_captioner("review_net", "review_net", _BOTH, "7e-4", "2e-3"),
    "fusion": _small_captioner("fusion", "fusion", _BOTH, "7e-4", "2e-3"),
    "fusion, only SigLIP": _small_captioner("fusion_siglip", "fusion", _SIGLIP, "7e-4", "2e-3"),
    "fusion, only DINOv2": _small_captioner("fusion_dino", "fusion", _DINO, "7e-4", "2e-3"),
}

_CAPTIONERS = Experiment(
    "The captioners on Flickr8k",
    columns={"cider_d": ("CIDEr-D", 1)},
    gains=("cider_d",),
    controls={},
    methods=_captioners,
    own_controls={"Supervised": "before_rl", "Beam search": "control"},
)

_FUSION = Experiment(
    "Fusing two encoders",
    columns={"cider_d": ("CIDEr-D", 1)},
    gains=("cider_d",),
    controls={
        label: (_captioners[label], "after_rl") for label in ("fusion, only DINOv2", "fusion, only SigLIP", "show_tell")
    },
    methods={"fusion": _captioners["fusion"]},
)


# Translation


def _translation_controls(name: str, command: str, start: Arm) -> dict[str, Row]:
    """Five supervised epochs take nearly as long as one epoch of RL."""
    command = f"{command} --xe-epochs 5 --rl-steps 0"
    supervised = Arm(f"{name}/supervised", command, start, ("3e-4", "1e-3"), "--xe-lr", judges=("length_penalty",))
    return {
        "Supervised": (start, "before_rl"),
        "Supervised, length penalty": (start, "length_penalty"),
        "More supervised updates": (supervised, "before_rl"),
        "More supervised updates, length penalty": (supervised, "length_penalty"),
    }


_translator = Arm("multi30k/start", _recipe("multi30k", "--rl-steps 0"), judges=("length_penalty",))

_MULTI30K = Experiment(
    "Multi30k translation",
    columns={"bleu": ("BLEU", 2)} | _TEXT_STATS,
    gains=("bleu",),
    controls=_translation_controls("multi30k", _recipe("multi30k"), _translator),
    methods={"RL": Arm("multi30k/rl", _recipe("multi30k", "--xe-epochs 0 --critic-epochs 0"), _translator)},
    reader_against="Supervised, length penalty",
    curve=_REWARD,
    is_headline=True,
)

_SMALL_TRANSLATOR = _recipe("multi30k", "--width 128 --embed-width 128 --min-count 4 --dropout 0.1")
_actor = Arm("critic/start", f"{_SMALL_TRANSLATOR} --xe-epochs 8 --rl-steps 0", judges=("length_penalty",))

# The arms with a critic share one that has learned for an epoch, beside the unchanged actor.
_critic_flags = "--xe-epochs 0 --rl-steps 0 --baseline critic --samples 1 --critic-epochs 1"
_critic = Arm("critic/critic_start", f"{_SMALL_TRANSLATOR} {_critic_flags}", _actor)


def _translation_rl(baseline: str, samples: int, *rates: str) -> Arm:
    flags = f"--xe-epochs 0 --critic-epochs 0 --rl-steps 200 --baseline {baseline} --samples {samples}"
    start = _critic if baseline in ("critic", "both") else _actor
    return Arm(f"critic/{baseline}_{samples}", f"{_SMALL_TRANSLATOR} {flags}", start, rates)


_CRITIC = Experiment(
    "Baselines on Multi30k",
    columns={"bleu": ("BLEU", 2)},
    gains=("bleu",),
    controls=_translation_controls("critic", _SMALL_TRANSLATOR, _actor),
    methods={
        "none, 1 sample": _translation_rl("none", 1, "2e-5", "1e-4"),
        "critic, 1 sample": _translation_rl("critic", 1, "1e-4", "4e-4"),
        "none, 4 samples": _translation_rl("none", 4, "5e-5", "2e-4"),
        "critic, 4 samples": _translation_rl("critic", 4, "3e-4", "8e-4"),
        "both, 4 samples": _translation_rl("both", 4, "3e-4", "8e-4"),
        "loo, 4 samples": _translation_rl("loo", 4, "3e-4", "8e-4"),
    },
)


# Code annotation

_annotator = Arm(
    "staqc/start",
    _recipe("staqc", "--rl-steps 0"),
    judges=("code_search $bf16 --stages before_rl code_alone second_retriever rare_words code_as_text",),
)

_annotation_rl = Arm(
    "staqc/rl",
    _recipe("staqc", "--retriever-epochs 0 --xe-epochs 0 --control-beam-size 0"),
    _annotator,
    judges=("code_search $bf16 --stages after_rl",),
)

_STAQC = Experiment(
    "StaQC code search",
    columns={
        "search_minilm": ("MRR, MiniLM", 3),
        "search_e5": ("MRR, E5", 3),
        "annotation_minilm": ("Annotations alone, MiniLM", 3),
        "length": ("Words", 1),
        "vocabulary": ("Different words", 0),
    },
    gains=("search_minilm", "search_e5"),
    controls={
        "Supervised": (_annotator, "before_rl"),
        "No annotations": (_annotator, "code_alone"),
        "A second retriever": (_annotator, "second_retriever"),
        "Rare words": (_annotator, "rare_words"),
        "The code as text": (_annotator, "code_as_text"),
    },
    methods={"RL": _annotation_rl},
    reader_against="Supervised",
    curve=_REWARD,
    is_headline=True,
)


# Questions, with the script's default networks

_SQUAD_DEFAULTS = "$root/discriminator_rl.py --data $data/squad"
_ANSWERER = "judge $bf16 --model google/flan-t5-small --every 3"
_ONLY_ITS_OUTPUTS = (f"{_ANSWERER} --only-after-rl",)
_asker = Arm("squad/start", f"{_SQUAD_DEFAULTS} --rl-steps 0", judges=(_ANSWERER,))

# Two supervised epochs take about as long as the half epoch of RL.
_supervised_asker = Arm(
    "squad/supervised",
    f"{_SQUAD_DEFAULTS} --control-beam-size 0 --xe-epochs 2 --rl-steps 0",
    _asker,
    rates=("1e-4", "5e-4"),
    rate_flag="--xe-lr",
    judges=_ONLY_ITS_OUTPUTS,
)


def _question_rl(name: str, fluency: float, relevance: float, answerability: float) -> Arm:
    weights = f"--fluency-gamma {fluency} --relevance-gamma {relevance} --answerability-gamma {answerability}"
    command = f"{_SQUAD_DEFAULTS} --control-beam-size 0 {weights}"
    return Arm(f"squad/{name}", command, _asker, ("5e-4", "1e-3"), judges=_ONLY_ITS_OUTPUTS)


_QUESTION_CONTROLS = {
    "Supervised": (_asker, "before_rl"),
    "Beam search": (_asker, "control"),
    "More supervised updates": (_supervised_asker, "after_rl"),
}

_all_three = _question_rl("all", 0.1, 1.5, 3)
_QUESTION_COLUMNS = {"outside_f1": ("Outside F1", 1), "bleu4": ("BLEU-4", 2), "copy_rate": ("Copy rate", 2)}

_SQUAD = Experiment(
    "SQuAD questions",
    columns=_QUESTION_COLUMNS | _TEXT_STATS,
    gains=("outside_f1", "bleu4"),
    controls=_QUESTION_CONTROLS,
    methods={"RL": _all_three},
    references={"People": (_asker, "people"), "A cloze": (_asker, "cloze")},
    reader_against="Beam search",
    curve=_REWARD,
    is_headline=True,
)

_REWARDS = Experiment(
    "Each reward on SQuAD",
    columns=_QUESTION_COLUMNS,
    gains=("outside_f1",),
    controls=_QUESTION_CONTROLS,
    methods={
        "No learned reward": _question_rl("penalties", 0, 0, 0),
        "Fluency": _question_rl("fluency_default", 0.1, 0, 0),
        "Fluency, weight 1": _question_rl("fluency", 1, 0, 0),
        "Relevance": _question_rl("relevance", 0, 1.5, 0),
        "Answerability": _question_rl("answerability", 0, 0, 3),
        "All three": _all_three,
    },
    reader_against="Beam search",
)


# CoDraw

_teller = Arm("codraw/start", _recipe("codraw", "--rl-steps 0"), judges=("judge",))

_CODRAW = Experiment(
    "CoDraw",
    columns={"similarity": ("Similarity, judge", 2), "outside_similarity": ("Similarity, linear Drawer", 2)}
    | _TEXT_STATS,
    gains=("similarity", "outside_similarity"),
    controls={"Supervised": (_teller, "before_rl"), "Template": (_teller, "template")},
    methods={"RL": Arm("codraw/rl", _recipe("codraw", "--drawer-epochs 0 --xe-epochs 0"), _teller, judges=("judge",))},
    references={"People": (_teller, "people")},
    reader_against="Template",
    curve=_REWARD,
    is_headline=True,
)


# A pretrained vision-language model


def _vlm(name: str, flags: str, start: Arm | None, *rates: str) -> Arm:
    return Arm(f"vlm/{name}", _recipe("flickr8k_vlm", flags), start, rates, judges=("judge",))


_vlm_as_it_came = _vlm("as_it_came", "--rl-steps 0", None)
_vlm_supervised = _vlm("supervised", "--xe-steps 75 --rl-steps 0", None, "5e-4", "1.5e-3")

# 250 supervised updates take about as long as the 75 of RL.
_vlm_more_flags = "--xe-steps 250 --rl-steps 0 --eval-every 50"
_vlm_more_supervised = _vlm("more_supervised", _vlm_more_flags, _vlm_supervised, "2e-4", "5e-4")

_VLM = Experiment(
    "SmolVLM on Flickr8k",
    columns={"cider_d": ("CIDEr-D", 1), "outside_finds_photo": ("Finds its photo", 3)},
    gains=("cider_d", "outside_finds_photo"),
    controls={
        "As it came": (_vlm_as_it_came, "before_rl"),
        "Supervised": (_vlm_supervised, "before_rl"),
        "More supervised updates": (_vlm_more_supervised, "before_rl"),
    },
    methods={
        "RL": _vlm("rl", "", None, "5e-4", "1e-3"),
        "Supervised, then RL": _vlm("both", "", _vlm_supervised, "2e-4", "5e-4"),
    },
    references={"People": (_vlm_as_it_came, "people")},
    reader_against="More supervised updates",
)


EXPERIMENTS = {
    "flickr8k": _FLICKR8K,
    "baselines": _BASELINES,
    "captioners": _CAPTIONERS,
    "fusion": _FUSION,
    "multi30k": _MULTI30K,
    "critic": _CRITIC,
    "staqc": _STAQC,
    "squad": _SQUAD,
    "rewards": _REWARDS,
    "codraw": _CODRAW,
    "vlm": _VLM,
}
