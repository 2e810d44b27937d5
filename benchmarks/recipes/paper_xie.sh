#!/bin/sh
# Question generation as in Xie et al. (2020), with the sizes, rewards and estimator of their released RL recipe.
# It needs a GPU.
#
# What still differs:
# - The data is SQuAD. The paper has HotpotQA, whose own files --data reads.
# - The discriminators are small and trained here, not BERT and SpanBERT. --fluency-model and its like take larger ones.
#   The relevance classifier also learns to reject copied spans and clozes.
# - The generator reads whole words in lower case, not WordPiece, and its encoder, decoder and output share them.
#   One mixture of the vocabulary and the pointer serves training, sampling and search.
# - Dropout is off while sampling, and beams are ranked by summed log-probability.
# - The rate can decay from the first plateau on, and not only after update 5,000.
#
# The original calls in the likelihood when its loss, a sum over 64 questions, is below -10. Ours is their mean.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../discriminator_rl.py" \
    --data "$data/squad" --answer none --no-case-feature --window 256 --passage-length 384 --max-length 64 \
    --width 512 --embed-width 300 --vocab-size 28996 --min-count 1 --dropout 0.3 --coverage-weight 0.1 \
    --fluency-gamma 0.2 --relevance-gamma 1 --answerability-gamma 1 --no-log-perplexity --epsilon 1e-16 --span best \
    --repeat-penalty 0 --truncation-penalty 0 --copy-penalty 0 \
    --batch-size 64 --optimizer-options betas=0.9,0.999 eps=1e-9 weight_decay=0 \
    --no-anneal-lr --plateau-decay 0.75 --plateau-patience 5 \
    --xe-epochs 10 --xe-lr 1e-3 --curriculum-epochs 1 \
    --rl-epochs 100 --lr 1e-5 --baseline none --samples 1 --sign-balancing --length-norm \
    --nll-weight 1 --nll-every 4 --nll-below -0.15625 --selection ratio \
    --eval-every 250 --eval-beam-size 5 \
    "$@"
