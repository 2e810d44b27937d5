#!/bin/sh
# X-modaler's beam-search trainer (Li et al., 2021) on the Meshed-Memory transformer. It needs a GPU.
# The rates, epochs and clipping are X-modaler's. The model, the search and the other settings are those of
# Cornia et al. (2020).
#
# What still differs:
# - The data is Flickr8k with 5 vectors for each photo. The papers have COCO, with up to 50 detected regions.
#   Give --data and --features for those.
# - Word vectors are tied, and encoder layers start as the identity.
# - Dropout is off in RL.
# - The supervised phase clips at RL's value. Its loss is a sum over a caption's tokens.
# - The batch and the beam in evaluation are Cornia's 10 and 5, not X-modaler's 8 and 2, and labels are not smoothed.
# - The reward counts each image, and not each caption, as one document.
#
# The original divides log p by the length limit of 20, and clips the gradient's entries at 0.1. We do not divide,
# so the same clipping is 2.
# The peak rate is Noam's: 512^-0.5 * 10000^-0.5. As in the original, the reward does not see the end token.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../beam_baseline.py" \
    --data "$data/flickr8k" --features "$data/flickr8k/siglip_base.npz" \
    --model meshed --width 512 --layers 3 --heads 8 --memory-slots 40 --max-length 20 \
    --batch-size 10 --max-grad-value 2 --weight-decay 0 \
    --xe-epochs 30 --xe-lr 4.42e-4 --xe-schedule noam --warmup-steps 10000 --dropout 0.1 --label-smoothing 0 \
    --rl-epochs 30 --lr 5e-6 --no-anneal-lr --beam-size 5 --no-reward-end-token \
    --eval-beam-size 5 \
    "$@"
