"""Scores samples in micro-batches of a bounded number of tokens, so that memory does not grow with the batch.

A micro-batch has one or more rows. A row is a prompt, followed by as many of its outputs as fit. A mask lets each
output see only the prompt and itself, so the prompt is read once and no cache is needed. For a model that cannot take
such a mask, a row has one output, and this is the library's plain forward pass.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import ranks
from common.errors import InputError
from common.hub import Network
from common.models.generator import MASKED_LOGIT
from common.prompts.samples import Decoding, Inputs, Sample, accepted, rope_switch

Row = list[Sample]  # all have the same prompt

_USUAL_TOKENS = 2048
_USUAL_TOKENS_ON_CPU = 384


@dataclass
class MicroBatch:
    """What the model reads at once. The tensors have an entry for each of the M tokens that count in the loss."""

    rows: list[Row]
    tokens: Tensor
    sample_index: Tensor  # the place of each token's sample in the list that was split
    sampled_log_prob: Tensor
    old_log_prob: Tensor | None = None  # for the script to fill in: as scored before the first optimiser step


def _is_sharded(model: Network) -> bool:
    return hasattr(model, "unshard")


def _length(row: Row) -> int:
    return len(row[0].prompt_ids) - 1 + sum(len(sample.ids) for sample in row)


def _fits_in_row(sample: Sample, row: Row, limit: int) -> bool:
    same_prompt = sample.prompt_ids == row[0].prompt_ids and _same_photos(sample, row[0])
    return same_prompt and _length([*row, sample]) <= limit


def _same_photos(a: Sample, b: Sample) -> bool:
    return a.photo_inputs is b.photo_inputs or not (a.photo_inputs or b.photo_inputs)


def split_into_micro_batches(
    model: Network, samples: list[Sample], decoding: Decoding, max_tokens: int | None
) -> list[MicroBatch]:
    """Each has at most `max_tokens`, padding included, or else a single sample that is longer than that."""
    if not max_tokens:  # a long prompt gets more room, or it would be read again for every output
        usual = _USUAL_TOKENS_ON_CPU if model.device.type == "cpu" else _USUAL_TOKENS
        max_tokens = max(usual, usual // 2 + max(len(sample.prompt_ids) for sample in samples))
    samples = list(map(copy.copy, samples))  # so that each is known by its identity, even if it was given twice
    max_tokens = int(min(max_tokens, rope_switch(model)))
    row_limit = min(max_tokens, decoding.longest_packed_row)
    if max(_length([sample]) for sample in samples) > decoding.longest_packed_row:
        row_limit = 0  # the model must make its own masks, as they slide
    if any(sample.photo_inputs and sample.prompt_ids[-1] in decoding.forbidden for sample in samples):
        row_limit = 0  # a prompt's last token is read once for each output, which a photo's token cannot be

    rows: list[Row] = []
    for sample in samples:
        if rows and _fits_in_row(sample, rows[-1], row_limit):
            rows[-1].append(sample)
        else:
            rows.append([sample])

    # Short rows share a micro-batch, whose first row is its longest. Photos of different prompts are not mixed.
    groups: list[list[Row]] = []
    for row in sorted(rows, key=_length, reverse=True):
        for group in groups:
            longest = group[0]
            padded_size = (len(group) + 1) * _length(longest)
            if padded_size <= max_tokens and _same_photos(longest[0], row[0]):
                group.append(row)
                break
        else:
            groups.append([row])

    places = {id(sample): n for n, sample in enumerate(samples)}
    micro_batches = [_as_micro_batch(group, places, model.device) for group in groups]

    # A sharded model needs every process in every pass. So a process that has fewer adds some without tokens.
    if _is_sharded(model):
        last = micro_batches[-1]
        empty = MicroBatch(last.rows, last.tokens[:0], last.sample_index[:0], last.sampled_log_prob[:0])
        micro_batches += [empty] * (ranks.all_reduce_max(len(micro_batches)) - len(micro_batches))
    return micro_batches


def _as_micro_batch(rows: list[Row], places: dict[int, int], device: torch.device) -> MicroBatch:
    tokens, index, log_probs, mask = [], [], [], []
    for row in rows:
        for sample in row:
            tokens += sample.ids
            index += [places[id(sample)]] * len(sample.ids)
            log_probs += sample.log_probs
            mask += sample.mask
    in_loss = torch.tensor(mask)
    return MicroBatch(rows, *(torch.tensor(values)[in_loss].to(device) for values in (tokens, index, log_probs)))


def padded(rows: list[list[int]] | list[list[bool]], device: torch.device) -> Tensor:
    """With 0 or False on the right."""
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(device)


def _lay_out(rows: list[Row], opening: list[int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each [rows, T]: the ids, the output that each belongs to (0 for the prompt), and where a token is predicted.

    Each output starts with its own copy of the prompt's last token, whose position predicts its first token.
    """
    all_ids, all_owners, all_predicts = [], [], []
    for row in rows:
        *ids, last = opening or row[0].prompt_ids
        owners = [0] * len(ids)
        predicts = [False] * len(ids)
        for number, sample in enumerate(row, 1):
            ids += [last, *sample.ids[:-1]]
            owners += [number] * len(sample.ids)
            predicts += sample.mask
        all_ids.append(ids)
        all_owners.append(owners)
        all_predicts.append(predicts)
    return padded(all_ids, device), padded(all_owners, device), padded(all_predicts, device)


def with_photos(model: Network, sample: Sample, ids: Tensor) -> Inputs:
    """The prompt's photos for each row of `ids`. The outputs' tokens are marked as text."""
    prompt_ids = ids.new_tensor([sample.prompt_ids])
    _, inputs = model._expand_inputs_for_generation(len(ids), False, prompt_ids, **copy.deepcopy(sample.photo_inputs))
    text_type = int(model.config.model_type == "paligemma")  # its type 0 is the prompt, which is seen both ways
    for name, types in inputs.items():
        if name.endswith("token_type_ids"):
            inputs[name] = pad(types, (0, ids.shape[1] - types.shape[1]), value=text_type)
    return inputs


def _side_by_side(model: Network, inputs: Inputs, owners: Tensor) -> Inputs:
    """The mask and the positions for rows that hold several outputs."""
    is_prompt = owners == 0
    sees = ((owners[:, :, None] == owners[:, None]) | is_prompt[:, None]).tril()  # [rows, T, T]
    mask = torch.where(sees, 0, torch.finfo(model.dtype).min).to(model.dtype)

    # The library numbers a row as one text, which matters with photos. Each output then moves back to the prompt's end.
    positions = model._prepare_position_ids_for_generation(inputs["input_ids"], inputs)
    hidden_before = (~sees).tril().sum(2)
    return {"attention_mask": mask[:, None], "position_ids": positions - hidden_before}


def _with_encoder(model: Network, rows: list[Row], decoder_ids: Tensor) -> Inputs:
    """An encoder-decoder's inputs. A row's prompt is encoded once, except in a sharded model, which runs only whole."""
    ids = padded([row[0].prompt_ids for row in rows], model.device)
    mask = padded([[1] * len(row[0].prompt_ids) for row in rows], model.device)
    row_of_output = ids.new_tensor([n for n, row in enumerate(rows) for _ in row])
    inputs = {"attention_mask": mask[row_of_output], "decoder_input_ids": decoder_ids}
    if _is_sharded(model):
        return inputs | {"input_ids": ids[row_of_output]}
    encoded = model.get_encoder()(input_ids=ids, attention_mask=mask)
    return inputs | {"encoder_outputs": type(encoded)(last_hidden_state=encoded.last_hidden_state[row_of_output])}


def logits_of(model: Network, rows: list[Row], decoding: Decoding) -> Tensor:
    """The model's raw logits [M, V] for the tokens that count in the loss."""
    if decoding.decoder_opening:
        outputs = [[sample] for row in rows for sample in row]
        ids, _, predicts = _lay_out(outputs, decoding.decoder_opening, model.device)
        inputs = _with_encoder(model, rows, ids)
    else:
        ids, owners, predicts = _lay_out(rows, [], model.device)
        inputs = {"input_ids": ids}
        if rows[0][0].photo_inputs:
            inputs |= with_photos(model, rows[0][0], ids)
        if any(len(row) > 1 for row in rows):
            inputs |= _side_by_side(model, inputs, owners)
    only_needed = accepted(model, logits_to_keep=predicts)
    logits = model(**inputs, **only_needed, use_cache=False).logits
    return logits if only_needed else logits[predicts]


def to_log_probs(logits: Tensor, decoding: Decoding) -> Tensor:
    """The distribution [N, V] that is sampled from and scored, in float32. Both come through here."""
    logits = logits.float()
    if decoding.temperature not in (0, 1):
        logits = logits / decoding.temperature
    if len(decoding.forbidden):
        logits = logits.index_fill(1, decoding.forbidden, MASKED_LOGIT)
    return logits.log_softmax(1)


def score(model: Network, micro_batch: MicroBatch, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """The log-probabilities of its tokens [M], and of all tokens that could stand in their places [M, V]."""
    is_training = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
    if is_training and not model.training and model.is_activation_checkpointing:
        raise InputError("transformers ignores activation checkpointing in eval mode. Also call model.train()")
    log_probs = to_log_probs(logits_of(model, micro_batch.rows, decoding), decoding)
    if not len(micro_batch.tokens):  # a sharded model's extra pass
        log_probs = log_probs[:0]
    return log_probs.gather(1, micro_batch.tokens[:, None])[:, 0], log_probs
