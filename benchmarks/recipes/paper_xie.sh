#!/bin/sh
# Question generation as in Xie et al. (2020), with the sizes, rewards and estimator of their released RL recipe.
# It needs a GPU.
#
# What still differs:
# - The data is SQuAD. The paper has HotpotQA, whose own files --data reads.
# - The discriminators are small and trained here, not BERT and SpanBERT. --fluency-model and its like take larger ones.
#   The relevance classifier also learns to reject copied spans and clozes.
# - The fluency term is 0.5 ln(60 / perplexity), not 0.2 (10 - perplexity). The paper's form suits BERT's perplexity of
#   8.85, and with our language model it swamps the other terms. docs/discriminator_rl.md has the measurement.
# - Epsilon is 1e-4, not 1e-16, so a discriminator that is certain earns 8.5 and not 36.
# - The reader's best span is sought among all spans of up to 64 words, and not only its top 5 starts and ends.
# - The generator reads whole words in lower case, not WordPiece, and its encoder, decoder and output share them.
#   One mixture of the vocabulary and the pointer serves training, sampling and search.
# - Its readout is 300 wide, not 256, and its weights are not clamped to 32.
# - Dropout is off while sampling, and beams are ranked by summed log-probability.
# - A sample may be 64 tokens long, and not only as long as its batch's longest real question.
# - The rate can decay from the first plateau on, and not only after update 5,000. In RL it can decay to 1e-6, and not
#   only once.
#
# The original's loss is a sum over 64 questions, and ours is their mean. So two of its numbers are divided by 64: the
# gradient's largest norm, 5, and the loss below which the likelihood is added, -10. That norm also clips the
# discriminators' gradients.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../discriminator_rl.py" \
    --data "$data/squad" --answer none --no-case-feature --window 256 --passage-length 384 --max-length 64 \
    --width 512 --embed-width 300 --vocab-size 28996 --min-count 1 --dropout 0.3 --coverage-weight 0.1 \
    --fluency-gamma 0.5 --fluency-alpha 60 --relevance-gamma 1 --answerability-gamma 1 --epsilon 1e-4 --span best \
    --repeat-penalty 0 --truncation-penalty 0 --copy-penalty 0 \
    --batch-size 64 --max-grad-norm 0.078125 --optimizer-options betas=0.9,0.999 eps=1e-9 weight_decay=0 \
    --no-anneal-lr --plateau-decay 0.75 --plateau-patience 5 \
    --xe-epochs 10 --xe-lr 1e-3 --curriculum-epochs 1 \
    --rl-epochs 100 --lr 1e-5 --baseline none --samples 1 --sign-balancing --length-norm \
    --nll-weight 1 --nll-every 4 --nll-below -0.15625 --selection ratio \
    --eval-every 250 --eval-beam-size 5 \
    "$@"
