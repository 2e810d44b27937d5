"""Samples a whole batch without gradients. A prompt is read once for all its samples, and rows leave as they end."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch

from common.data.subwords import Subwords
from common.decoding import draw
from common.hub import Network
from common.models.generator import frozen
from common.padding import Groups
from common.prompts.encoding import Prompt
from common.prompts.samples import Decoding, Sample
from common.prompts.scoring import to_log_probs
from common.prompts.steppers import is_plain_transformer, start_stepper
from common.prompts.vision_tower import photo_inputs

Sampler = Callable[[Network, Sequence[Prompt], int, Decoding], list[Sample]]  # `sample`, or a script's own


def _empty_sample(model: Network, prompt: Prompt, subwords: Subwords) -> Sample:
    if not prompt.example.photos:
        return Sample(prompt.example.columns, prompt.ids)
    processed = prompt.inputs()
    return Sample(prompt.example.columns, processed["input_ids"][0].tolist(), photo_inputs(model, subwords, processed))


def sample(model: Network, prompts: Sequence[Prompt], count: int, decoding: Decoding) -> list[Sample]:
    """`count` outputs for the first prompt, then as many for the second, and so on."""
    empty = [_empty_sample(model, prompt, decoding.subwords) for prompt in prompts]
    return extend(model, [start for start in empty for _ in range(count)], decoding)


def reference_samples(
    model: Network, prompts: Sequence[Prompt], references: Groups, index: list[int], decoding: Decoding
) -> list[Sample]:
    """The references of the prompts at `index`, as samples. Tokens that the model may not write do not count."""
    forbidden = set(decoding.forbidden.tolist())
    samples = []
    for i in index:
        empty = _empty_sample(model, prompts[i], decoding.subwords)
        for ids in references[i]:
            samples.append(replace(empty.followed_by(ids, True), mask=[token not in forbidden for token in ids]))
    return samples


def _text_key(one: Sample) -> Hashable:
    """It is equal for samples of one prompt that hold the same tokens."""
    return id(one.prompt_ids), tuple(one.ids)


def extend(model: Network, samples: list[Sample], decoding: Decoding) -> list[Sample]:
    """Let the model continue each sample, up to an end token or for `decoding.max_length` tokens."""
    # With the library's own cache, photos take no padding, and nor does an encoder-decoder's decoder.
    is_plain = is_plain_transformer(model)
    batches: dict[Hashable, list[int]] = defaultdict(list)
    for n, one in enumerate(samples):
        if one.photo_inputs and not is_plain:
            batches[_text_key(one)].append(n)
        else:
            batches[len(one.ids) if decoding.decoder_opening else None].append(n)

    extended = list(samples)
    with frozen(model):
        for index in batches.values():
            for n, longer in zip(index, _write(model, [samples[n] for n in index], decoding), strict=True):
                extended[n] = longer
    return extended


def _write(model: Network, samples: list[Sample], decoding: Decoding) -> list[Sample]:
    # Read each distinct text once, and then repeat its row.
    keys = list(map(_text_key, samples))
    distinct = dict(zip(keys, samples, strict=True))
    stepper = start_stepper(model, list(distinct.values()), decoding)
    stepper.keep(torch.tensor(list(map(list(distinct).index, keys)), device=model.device))

    ids: list[list[int]] = [[] for _ in samples]
    log_probs: list[list[float]] = [[] for _ in samples]
    unfinished = list(range(len(samples)))  # the sample in each row of the batch
    for step in range(1, decoding.max_length + 1):
        distribution = to_log_probs(stepper.logits, decoding)
        tokens = draw(distribution) if decoding.temperature else distribution.argmax(1)
        chosen = distribution.gather(1, tokens[:, None])[:, 0]
        for n, token, log_prob in zip(unfinished, tokens.tolist(), chosen.tolist(), strict=True):
            ids[n].append(token)
            log_probs[n].append(log_prob)

        going_on = [row for row, n in enumerate(unfinished) if ids[n][-1] not in decoding.ends]
        if not going_on or step == decoding.max_length:
            break
        if len(going_on) < len(unfinished):
            rows = tokens.new_tensor(going_on)
            stepper.keep(rows)
            tokens = tokens[rows]
            unfinished = [unfinished[row] for row in going_on]
        stepper.step(tokens)
    return [one.followed_by(ids[n], True, log_probs[n]) for n, one in enumerate(samples)]
