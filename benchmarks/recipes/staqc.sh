#!/bin/sh
# Titles for SQL snippets, on StaQC. Results: docs/a2c_seq2seq.md.
#
# The reward is the snippet's rank when its title is the query. The bag of words counts each word once, so loops earn
# nothing. The KL term and the supervised loss keep the titles English, and the BLEU term keeps them from getting short.
# Every repeated word costs, or the titles stutter. Cooler samples show the loops that greedy decoding would fall into.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../a2c_seq2seq.py" \
    --data "$data/staqc_sql" --reward retrieval --dropout 0.3 --xe-epochs 6 --eval-every 597 \
    --retriever-model bag --retriever-width 256 --retriever-batch-size 512 --retriever-lr 5e-3 \
    --retriever-epochs 10 --search-epochs 0 \
    --rl-epochs 0.5 --lr 1e-3 --baseline loo --temperature 0.7 \
    --kl-coef 0.02 --nll-weight 0.005 --repeat-penalty 0.15 --repeat-order 1 --bleu-weight 1 \
    "$@"
