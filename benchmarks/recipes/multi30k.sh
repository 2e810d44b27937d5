#!/bin/sh
# German to English on Multi30k, rewarded by sentence BLEU. Results: docs/a2c_seq2seq.md.
#
# Every evaluation uses beam search, so the "before" column is the control that RL has to beat.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../a2c_seq2seq.py" \
    --data "$data/multi30k_de_en" --xe-epochs 13 --dropout 0.3 --label-smoothing 0.1 \
    --max-source-length 33 --max-length 34 \
    --rl-epochs 1 --lr 4e-4 --baseline loo --samples 5 --temperature 0.8 \
    --eval-beam-size 5 --eval-every 1816 \
    "$@"
