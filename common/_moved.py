"""Module names of earlier releases, which users' copies of the scripts still import."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A released module -> the modules that hold its names today, all below `common`. Of two, the later one wins.
# A task's `_released.py` has what only those copies call.
_MOVED = {
    "asking": ["questions.evaluation", "questions._released"],
    "audit": ["questions.audit"],
    "captioning": ["captions.evaluation", "captions._released"],
    "scene_page": ["codraw.page"],
    "speedups": ["models.speedups"],
    "telling": ["codraw.evaluation", "codraw._released"],
    "text_to_text": ["pairs.evaluation", "pairs.predict"],
    "data.caption_files": ["captions.files"],
    "data.captions": ["captions.data", "captions._released"],
    "data.false_questions": ["questions.false_questions"],
    "data.feature_files": ["captions.feature_files"],
    "data.features": ["captions.features"],
    "data.game_files": ["codraw.files"],
    "data.games": ["codraw.data", "codraw._released"],
    "data.pair_files": ["pairs.files"],
    "data.pairs": ["pairs.data", "pairs._released"],
    "data.passages": ["questions.passages"],
    "data.question_files": ["questions.files"],
    "data.questions": ["questions.data", "questions._released"],
    "data.scenes": ["codraw.scenes"],
    "data.toy_captions": ["captions.toy"],
    "data.toy_games": ["codraw.toy"],
    "data.toy_pairs": ["pairs.toy"],
    "data.toy_questions": ["questions.toy"],
    "data.word_vectors": ["pairs.word_vectors"],
    "metrics.similarity": ["codraw.similarity"],
    "models.captioners": ["captions.build"],
    "models.discriminators": ["questions.discriminators"],
    "models.drawer": ["codraw.drawer"],
    "models.game_networks": ["codraw.build", "codraw._released"],
    "models.pair_networks": ["pairs.build"],
    "models.pointer": ["questions.pointer"],
    "models.pretrained": ["questions.pretrained_discriminators"],
    "models.question_networks": ["questions.build", "questions._released"],
    "models.recurrent": ["captions.show_tell", "models.recurrence"],
    "models.retriever": ["pairs.retriever"],
    "models.review": ["captions.review"],
    "models.seq2seq": ["pairs.seq2seq"],
    "models.steps": ["models.recurrence"],
    "models.teller": ["codraw.teller"],
    "models.transformer": ["captions.transformer"],
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == "common" and module in _MOVED:
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = _MOVED[module.__name__.removeprefix("common.")]
        homes = [importlib.import_module(f"common.{name}") for name in names]
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
            return
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


sys.meta_path.append(_MovedModules())
