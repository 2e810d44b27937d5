#!/bin/sh
# CoaCor (Yao et al., 2019), with the sizes, estimator and schedule of its released recipe. It needs a GPU.
#
# What still differs:
# - The training split is our own, with 25,451 pairs. The paper's is 3.5 times as large.
# - Dropout is off in RL. The actor's RL loss is a mean over samples, not a sum, so its gradient is clipped less often.
# - A reference is cut to 20 tokens with its end token, and not before it.
# - RL starts from the best supervised epoch, and its rate can decay from its 15th epoch, not its 21st.
# - The critic keeps --critic-lr in RL, where the original gives it the actor's rate.
# - The retrievers have a shortcut and layer norms, word vectors as wide as their states, and the actor's dropout.
#   They learn from every negative in a batch, for a fixed number of epochs, with a clipped gradient and with
#   Adam's second beta at 0.98.
# - Padding never reaches any network, and ties count against the true code.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../a2c_seq2seq.py" \
    --data "$data/staqc_sql" --reward retrieval --max-source-length 120 --max-length 20 \
    --no-modern --input-feeding --init-range 0.1 --width 512 --embed-width 512 --critic-width 512 --dropout 0.5 \
    --retriever-width 800 --retriever-batch-size 256 --retriever-lr 1e-3 --margin 0.05 \
    --retriever-epochs 100 --search-epochs 100 \
    --batch-size 64 --optimizer-options betas=0.9,0.999 --keep-moments \
    --no-anneal-lr --plateau-decay 0.5 --decay-after 15 --min-lr 1e-6 \
    --xe-epochs 14 --xe-lr 1e-3 --critic-epochs 10 --rl-epochs 40 --lr 1e-4 --baseline critic --samples 1 \
    --kl-coef 0 --nll-weight 0 --repeat-penalty 0 --bleu-weight 0 \
    "$@"
