#!/bin/sh
# Questions on SQuAD, by LoRA adapters in Flan-T5. Results: docs/discriminator_rl.md. It needs seqrl[pretrained].
#
# The reward is a pretrained reader's confidence in the answer. That alone pays for copying the passage, so copied words
# cost, and the relevance classifier rejects clozes. BLEU and the supervised loss keep the questions like people's.
# A pretrained generator needs no fluency reward. The beam-search control is left out, because on a CPU it would take
# longer than RL.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../discriminator_rl.py" \
    --data "$data/squad" --model google/flan-t5-small --lora-rank 32 --batch-size 16 --max-length 30 \
    --xe-epochs 0.6 --xe-lr 1e-3 \
    --answerability-model distilbert/distilbert-base-cased-distilled-squad --passage-length 48 \
    --fluency-gamma 0 --relevance-gamma 1.5 --copy-penalty 3 --bleu-weight 5 \
    --rl-steps 70 --lr 7e-4 --temperature 0.8 --nll-weight 0.5 \
    --control-beam-size 0 \
    "$@"
